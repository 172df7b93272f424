/* Opens a package for lampwork.h: finds its members, checks them, loads the best library, maps the weights. Linux. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "package.h"

enum { ENDING_BYTES = 256 };

typedef struct {
    const unsigned char *data;
    uint64_t bytes;
    uint32_t crc;
    bool is_compressed;
} member;

typedef struct {
    const char *name;
    const lw_description *description;
    bool (*invoke)(const lw_invocation *, lw_error *);
    void *constants;
    size_t constant_bytes;
    int64_t first_weight; /* in a session's table, where the address of its constants follows its weights' */
} function;

struct lw_session {
    lw_model *model;
    char *state;
    pthread_mutex_t turn;
    void *weights[];
};

struct lw_model {
    unsigned char *file;
    uint64_t file_bytes;
    int descriptor;
    int64_t changed, written;           /* the file's times when it was last found whole */
    unsigned char ending[ENDING_BYTES]; /* of the zip's directory, which has the checksum of the manifest */
    member stored_weights;
    function *functions;
    int function_count, threads;
    int64_t table_length;
    lw_host host;
    void *zeros;
    size_t zero_bytes, state_bytes;
    bool writes_weights;
    const lw_function_description *shared; /* of any function, or NULL in an older package */
    lw_session *own;
};

static bool refuse(lw_error *error, const char *kind, const char *message, const char *detail) {
    snprintf(error->kind, sizeof error->kind, "%s", kind);
    snprintf(error->message, sizeof error->message, "%s%s", message, detail);
    return false;
}

#define DAMAGED(message, detail) refuse(error, "PackageError", message, detail)
#define NO_MEMORY refuse(error, "MemoryError", "not enough memory", "")

/* ---- The zip ---- */

/* A little-endian number, which reads as 0 outside the file. */
static uint64_t number_at(const lw_model *m, uint64_t at, int bytes) {
    uint64_t value = 0;
    if (at <= m->file_bytes && (uint64_t)bytes <= m->file_bytes - at) memcpy(&value, m->file + at, bytes);
    return value;
}

/* A field that is too small for its number is all ones, and the number is next in the zip64 extra field. */
static uint64_t widened(const lw_model *m, uint64_t at, uint64_t *extra) {
    uint64_t value = number_at(m, at, 4);
    return value == UINT32_MAX ? number_at(m, (*extra += 8) - 8, 8) : value;
}

static bool find_member(const lw_model *m, const char *name, member *found) {
    enum { END = 0x06054b50, LOCATOR = 0x07064b50, ENTRY = 0x02014b50, END_BYTES = 22, LOCATOR_BYTES = 20 };
    const uint64_t end = m->file_bytes - END_BYTES, locator = end - LOCATOR_BYTES, length = strlen(name);
    if (number_at(m, end, 4) != END) return false;
    uint64_t at = number_at(m, end + 16, 4);
    if (number_at(m, locator, 4) == LOCATOR) at = number_at(m, number_at(m, locator + 8, 8) + 48, 8);
    for (; number_at(m, at, 4) == ENTRY;
         at += 46 + number_at(m, at + 28, 2) + number_at(m, at + 30, 2) + number_at(m, at + 32, 2)) {
        if (number_at(m, at + 28, 2) != length || at + 46 + length > m->file_bytes) continue;
        if (memcmp(m->file + at + 46, name, length)) continue;
        uint64_t extra = at + 46 + length + 4;
        widened(m, at + 24, &extra); /* the size once inflated */
        const uint64_t bytes = widened(m, at + 20, &extra), header = widened(m, at + 42, &extra);
        const uint64_t start = header + 30 + number_at(m, header + 26, 2) + number_at(m, header + 28, 2);
        if (start > m->file_bytes || bytes > m->file_bytes - start) return false;
        *found = (member){m->file + start, bytes, (uint32_t)number_at(m, at + 16, 4), number_at(m, at + 10, 2)};
        return true;
    }
    return false;
}

/* CRC-32, eight bytes at a step. */
static bool is_intact(const member *m) {
    uint32_t table[8][256], crc = UINT32_MAX;
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t remainder = byte;
        for (int bit = 0; bit < 64; bit++) {
            remainder = remainder >> 1 ^ (remainder & 1 ? 0xedb88320 : 0);
            table[bit / 8][byte] = remainder;
        }
    }
    uint64_t at = 0, word;
    for (; at + 8 <= m->bytes; at += 8) {
        memcpy(&word, m->data + at, 8);
        word ^= crc, crc = 0;
#pragma GCC unroll 8
        for (int byte = 0; byte < 8; byte++) crc ^= table[7 - byte][word >> 8 * byte & 0xff];
    }
    for (; at < m->bytes; at++) crc = crc >> 8 ^ table[0][(crc ^ m->data[at]) & 0xff];
    return ~crc == m->crc;
}

static bool read_member(const lw_model *m, const char *name, member *found, lw_error *error) {
    if (!find_member(m, name, found)) return DAMAGED("the package is damaged, or is none: it lacks ", name);
    if (found->is_compressed) return DAMAGED("the package has been zipped again, which has compressed ", name);
    return is_intact(found) || DAMAGED("the package is damaged: a checksum is wrong for ", name);
}

/* ---- Cores ---- */

enum { FOLDER_BYTES = 2048 };

/* A file's first or second number. It is 0 where there is none. */
static long long number_in(const char *folder, const char *name, int which) {
    char path[2 * FOLDER_BYTES];
    long long numbers[2] = {0};
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    const int found = fscanf(file, "%lld %lld", numbers, numbers + 1);
    fclose(file);
    return which < found ? numbers[which] : 0;
}

/* At most `cores`, and the CPU quota, rounded up, of each control group from this process's to the top. */
static int within_quota(int cores, const char *membership, const char *mount) {
    FILE *groups = fopen(membership, "re");
    if (!groups) return cores;
    for (char line[FOLDER_BYTES / 2], folder[FOLDER_BYTES]; fgets(line, sizeof line, groups);) {
        const char *path = strchr(line, '/');
        const bool v1 = strstr(line, ":cpu:") || strstr(line, ":cpu,") || strstr(line, ",cpu:");
        if (!path || (!v1 && strncmp(line, "0::", 3))) continue;
        const int top = snprintf(folder, sizeof folder, v1 ? "%s/cpu" : "%s", mount);
        snprintf(folder + top, sizeof folder - top, "%.*s", (int)strcspn(path, "\n"), path);
        for (char *end = strchr(folder, 0); end; end = strrchr(folder + top, '/')) {
            *end = 0;
            const long long allowed = number_in(folder, v1 ? "cpu.cfs_quota_us" : "cpu.max", 0);
            const long long period = number_in(folder, v1 ? "cpu.cfs_period_us" : "cpu.max", !v1);
            if (allowed > 0 && period > 0 && (allowed - 1) / period < cores) cores = (int)((allowed - 1) / period) + 1;
        }
    }
    fclose(groups);
    return cores;
}

/* More threads than cores would only wait for each other. */
static int choose_threads(int asked) {
    cpu_set_t mask;
    const int cores = sched_getaffinity(0, sizeof mask, &mask) ? (int)sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&mask);
    return asked <= 0 ? within_quota(cores, "/proc/self/cgroup", "/sys/fs/cgroup") : asked < cores ? asked : cores;
}

/* ---- Opening ---- */

static int64_t nanoseconds(struct timespec time) { return time.tv_sec * INT64_C(1000000000) + time.tv_nsec; }

static bool read_ending(const lw_model *m, unsigned char ending[ENDING_BYTES]) {
    return pread(m->descriptor, ending, ENDING_BYTES, (off_t)m->file_bytes - ENDING_BYTES) == ENDING_BYTES;
}

/* Mapped weights follow their file, so nobody may have written into it. It may have been renamed, deleted or touched.
 */
static bool is_unchanged(lw_model *m, lw_error *error) {
    struct stat status;
    unsigned char ending[ENDING_BYTES];
    bool is_whole = fstat(m->descriptor, &status) == 0 && (uint64_t)status.st_size == m->file_bytes;
    if (is_whole && nanoseconds(status.st_ctim) != __atomic_load_n(&m->changed, __ATOMIC_RELAXED)) {
        is_whole = read_ending(m, ending) && !memcmp(ending, m->ending, ENDING_BYTES);
        if (is_whole && nanoseconds(status.st_mtim) != __atomic_load_n(&m->written, __ATOMIC_RELAXED))
            is_whole = !m->writes_weights && is_intact(&m->stored_weights);
        if (is_whole) __atomic_store_n(&m->written, nanoseconds(status.st_mtim), __ATOMIC_RELAXED);
        if (is_whole) __atomic_store_n(&m->changed, nanoseconds(status.st_ctim), __ATOMIC_RELAXED);
    }
    return is_whole || DAMAGED("the package was overwritten after it was opened; open it again", "");
}

static bool map_file(lw_model *m, const char *path, lw_error *error) {
    struct stat status;
    const int file = m->descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0)
        return refuse(error, errno == ENOENT ? "FileNotFoundError" : "OSError", "cannot open the package: ",
                      strerror(errno));
    if (fstat(file, &status) == 0 && status.st_size > 0) {
        /* Private, so that pages are shared with other processes until this model writes to its own buffers. */
        void *mapped = mmap(NULL, status.st_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file, 0);
        if (mapped != MAP_FAILED) m->file = mapped, m->file_bytes = status.st_size;
        m->changed = nanoseconds(status.st_ctim), m->written = nanoseconds(status.st_mtim);
        read_ending(m, m->ending);
    }
    return m->file || DAMAGED("the package is empty, or cannot be mapped", "");
}

static bool read_format(const lw_model *m, int *format, lw_error *error) {
    member manifest;
    char start[32] = {0};
    if (!read_member(m, "manifest.json", &manifest, error)) return false;
    memcpy(start, manifest.data, manifest.bytes < sizeof start ? manifest.bytes : sizeof start - 1);
    sscanf(start, " { \"format\" : %9d", format);
    return (*format >= 1 && *format <= LW_PACKAGE_FORMAT) ||
           DAMAGED("the package has a format that this loader does not know", "");
}

static bool can_run(const char *target) {
#if defined(__x86_64__)
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); /* these imply F16C */
    if (!strcmp(target, "avx2")) return avx2;
    if (!strcmp(target, "avx512"))
        return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#elif defined(__aarch64__)
    if (!strcmp(target, "neon")) return true;
#endif
    return !strcmp(target, "baseline");
}

enum { NAME_BYTES = 128 };

/* Gives the name of a library for the best target that this CPU runs. */
static bool name_library(const lw_model *m, int number, char name[NAME_BYTES]) {
    static const char *const TARGETS[] = {"avx512", "avx2", "neon", "baseline"};
    struct utsname system;
    member found;
    uname(&system);
    for (size_t n = 0; n < sizeof TARGETS / sizeof *TARGETS; n++) {
        snprintf(name, NAME_BYTES, "libraries/%s/%s/%d.so", system.machine, TARGETS[n], number);
        if (can_run(TARGETS[n]) && find_member(m, name, &found)) return true;
    }
    snprintf(name, NAME_BYTES, "%s", system.machine);
    return false;
}

/* A library stays loaded, since its pool's threads run its code. So each is loaded once, however often it is opened. */
static void *load_library(const member *library) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct loaded {
        struct loaded *next;
        void *handle;
        uint64_t bytes;
        unsigned char content[];
    } *all;
    pthread_mutex_lock(&lock);
    struct loaded *one = all;
    while (one && (one->bytes != library->bytes || memcmp(one->content, library->data, one->bytes))) one = one->next;
    if (!one && (one = calloc(1, sizeof *one + library->bytes))) {
        char path[32]; /* the file stays open, or its path would come to name another library */
        const int file = memfd_create("lampwork", MFD_CLOEXEC);
        snprintf(path, sizeof path, "/proc/self/fd/%d", file);
        memcpy(one->content, library->data, one->bytes = library->bytes);
        if (write(file, one->content, one->bytes) == (ssize_t)one->bytes) one->handle = dlopen(path, RTLD_NOW);
        if (one->handle) one->next = all, all = one;
        else close(file), free(one), one = NULL;
    }
    pthread_mutex_unlock(&lock);
    return one ? one->handle : NULL;
}

static void *map_zeros(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return NULL;
    madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

static void *weight_at(const lw_model *m, int64_t offset) {
    return offset < 0 ? (char *)m->zeros + ~offset : (void *)(m->stored_weights.data + offset);
}

static bool freeze(lw_model *m, function *f, void *handle, lw_error *error) {
    int64_t (*constant_bytes)(void) = dlsym(handle, "lw_constant_bytes");
    bool (*fill)(const lw_invocation *, lw_error *) = dlsym(handle, "lw_freeze");
    if (!constant_bytes || !fill) return true;
    const int count = f->description->weight_count;
    void **weights = calloc(count + 1, sizeof *weights);
    if (!weights || !(f->constants = map_zeros(f->constant_bytes = (size_t)constant_bytes() + 1)))
        return free(weights), NO_MEMORY;
    for (int n = 0; n < count; n++) weights[n] = weight_at(m, f->description->weight_offsets[n]);
    weights[count] = f->constants;
    const bool went_well = fill(&(lw_invocation){&m->host, weights, .threads = m->threads}, error);
    free(weights);
    return went_well;
}

static bool load_function(lw_model *m, function *f, const char *name, lw_error *error) {
    member library;
    if (!read_member(m, name, &library, error)) return false;
    void *handle = load_library(&library);
    const char *reason = handle ? NULL : dlerror();
    if (!handle) return DAMAGED("cannot load the package's library: ", reason ? reason : strerror(errno));

    const lw_description *(*describe)(void) = dlsym(handle, "lw_describe");
    const lw_function_description *(*describe_function)(void) = dlsym(handle, "lw_describe_function");
    void (*default_host)(lw_host *) = dlsym(handle, "lw_default_host");
    int64_t (*zero_bytes)(void) = dlsym(handle, "lw_zero_bytes");
    if (!describe || !default_host || !(f->invoke = dlsym(handle, "lw_invoke")))
        return DAMAGED("the package's library is not one of Lampwork's", "");
    f->description = describe();
    if (f->description->needs_torch) return DAMAGED("the package runs operators in torch, so it needs Python", "");
    if (m->stored_weights.bytes != (uint64_t)f->description->weights_bytes || (uintptr_t)m->stored_weights.data % 16)
        return DAMAGED("the package's weights are not as they were written", "");
    m->shared = describe_function ? describe_function() : NULL;
    f->name = m->shared ? m->shared->name : "forward";
    f->first_weight = m->table_length, m->table_length += f->description->weight_count + 1;
    m->writes_weights |= f->description->writes_weights;
    if (f == m->functions) {
        default_host(&m->host);
        if (!(m->zeros = map_zeros(m->zero_bytes = (size_t)(zero_bytes ? zero_bytes() : 0) + 1))) return NO_MEMORY;
    }
    return freeze(m, f, handle, error);
}

static int64_t state_count(const lw_model *m) { return m->shared ? m->shared->state_count : 0; }
static size_t room_for(lw_span span) {
    return (size_t)(span.bytes + LW_CACHE_LINE - 1) / LW_CACHE_LINE * LW_CACHE_LINE;
}

static lw_session *make_session(lw_model *m, const char *from, lw_error *error);

static bool load(lw_model *m, lw_error *error) {
    member other;
    char name[NAME_BYTES];
    int format = 0, count = 1;
    if (!read_format(m, &format, error)) return false;
    if (find_member(m, "inductor/model.so", &other))
        return DAMAGED("the package was built by the inductor backend, so it needs Python and torch", "");
    if (!name_library(m, 0, name)) return DAMAGED("the package has no library that this CPU can run, which is ", name);
    if (!read_member(m, "weights.safetensors", &m->stored_weights, error)) return false;
    while (format >= 3 && name_library(m, count, name)) count++; /* without torch, each function is one library */
    if (!(m->functions = calloc(count, sizeof *m->functions))) return NO_MEMORY;
    while (m->function_count < count) {
        name_library(m, m->function_count, name);
        if (!load_function(m, m->functions + m->function_count++, name, error)) return false;
    }
    for (int64_t n = 0; n < state_count(m); n++) m->state_bytes += room_for(m->shared->state[n]);
    return (m->own = make_session(m, NULL, error));
}

lw_model *lw_open(const char *path, int threads, lw_error *error) {
    lw_model *m = calloc(1, sizeof *m);
    if (!m) return NO_MEMORY, NULL;
    m->threads = choose_threads(threads);
    if (map_file(m, path, error) && load(m, error)) return m;
    lw_close(m);
    return NULL;
}

void lw_close(lw_model *m) {
    if (!m) return;
    lw_free_session(m->own);
    if (m->descriptor >= 0) close(m->descriptor);
    if (m->file) munmap(m->file, m->file_bytes);
    for (function *f = m->functions; f < m->functions + m->function_count; f++)
        if (f->constants) munmap(f->constants, f->constant_bytes);
    if (m->zeros) munmap(m->zeros, m->zero_bytes);
    free(m->functions);
    free(m);
}

const void *lw_read_member(const lw_model *m, const char *name, uint64_t *bytes, lw_error *error) {
    member found;
    return read_member(m, name, &found, error) ? (*bytes = found.bytes, found.data) : NULL;
}

/* ---- Sessions ---- */

/* Gives a session new buffers: copies of those at `from`, or with NULL, of those in the package. */
static bool renew_state(lw_session *s, const char *from, lw_error *error) {
    lw_model *m = s->model;
    if (!is_unchanged(m, error)) return false;
    char *state = map_zeros(m->state_bytes + 1);
    if (!state) return NO_MEMORY;
    for (const function *f = m->functions; f < m->functions + m->function_count; f++) {
        const int count = f->description->weight_count;
        for (int n = 0; n < count; n++)
            s->weights[f->first_weight + n] = weight_at(m, f->description->weight_offsets[n]);
        s->weights[f->first_weight + count] = f->constants;
    }
    size_t at = 0;
    for (int64_t n = 0; n < state_count(m); at += room_for(m->shared->state[n++])) {
        const lw_span span = m->shared->state[n];
        if (from || span.offset >= 0)
            memcpy(state + at, from ? from + at : weight_at(m, span.offset), (size_t)span.bytes);
        for (const function *f = m->functions; f < m->functions + m->function_count; f++)
            for (int place = 0; place < f->description->weight_count; place++)
                if (f->description->weight_offsets[place] == span.offset)
                    s->weights[f->first_weight + place] = state + at;
    }
    if (s->state) munmap(s->state, m->state_bytes + 1);
    s->state = state;
    return true;
}

static lw_session *make_session(lw_model *m, const char *from, lw_error *error) {
    lw_session *s = calloc(1, sizeof *s + m->table_length * sizeof *s->weights);
    if (!s) return NO_MEMORY, NULL;
    s->model = m;
    pthread_mutex_init(&s->turn, NULL);
    return renew_state(s, from, error) ? s : (lw_free_session(s), NULL);
}

lw_session *lw_new_session(lw_model *m, lw_error *error) {
    if (m->shared || !m->writes_weights) return make_session(m, NULL, error);
    return DAMAGED("sessions need a package of this version; export it again", ""), NULL;
}

lw_session *lw_fork_session(lw_session *s, lw_error *error) {
    pthread_mutex_lock(&s->turn);
    lw_session *made = make_session(s->model, s->state, error);
    pthread_mutex_unlock(&s->turn);
    return made;
}

bool lw_reset_session(lw_session *s, lw_error *error) {
    pthread_mutex_lock(&s->turn);
    const bool went_well = !s->model->writes_weights || renew_state(s, NULL, error);
    pthread_mutex_unlock(&s->turn);
    return went_well;
}

void lw_free_session(lw_session *s) {
    if (!s) return;
    if (s->state) munmap(s->state, s->model->state_bytes + 1);
    pthread_mutex_destroy(&s->turn);
    free(s);
}

/* ---- Calling ---- */

static const function *find_function(const lw_model *m, const char *name) {
    for (const function *f = m->functions; f < m->functions + m->function_count; f++)
        if (!strcmp(f->name, name)) return f;
    return NULL;
}

const char *lw_function_name(const lw_model *m, int number) {
    return number >= 0 && number < m->function_count ? m->functions[number].name : NULL;
}

const lw_signature *lw_function_signature(const lw_model *m, const char *name) {
    const function *f = find_function(m, name);
    return f ? &f->description->signature : NULL;
}

const lw_signature *lw_signature_of(const lw_model *m) { return lw_function_signature(m, "forward"); }

typedef struct {
    const lw_signature *signature;
    const lw_tensor *inputs;
    lw_tensor *outputs;
    bool *is_given;
    const char *fault, *output; /* what is wrong with the memory that was given for one */
} call;

/* SIZE_MAX if it is too many to count. */
static size_t dense_bytes(const lw_tensor *t) {
    size_t bytes = t->dtype & 0xff;
    for (int d = 0; d < t->rank; d++)
        if (t->shape[d] < 0 || __builtin_mul_overflow(bytes, t->shape[d], &bytes)) return SIZE_MAX;
    return bytes;
}

static bool touches(const lw_tensor *input, uintptr_t start, size_t bytes) {
    uintptr_t first = (uintptr_t)input->data, end = first + (input->dtype & 0xff);
    for (int d = 0; d < input->rank; d++)
        *(input->strides[d] < 0 ? &first : &end) += (input->shape[d] - 1) * input->strides[d] * (input->dtype & 0xff);
    return bytes && dense_bytes(input) && first < start + bytes && start < end;
}

static const char *fault_of_given(const call *c, int32_t number, const lw_tensor *layout) {
    const lw_tensor *given = c->outputs + number;
    const uintptr_t start = (uintptr_t)given->data;
    const size_t bytes = dense_bytes(layout);
    if (given->dtype != layout->dtype || start % (layout->dtype & 0xff))
        return "there is another dtype, or a misaligned address, for output ";
    if (dense_bytes(given) < bytes || dense_bytes(given) == SIZE_MAX) return "there is too little room for output ";
    for (int n = 0; n < c->signature->input_count; n++)
        if (touches(c->inputs + n, start, bytes)) return "an input overlaps the memory for output ";
    for (int n = 0; n < c->signature->output_count; n++) {
        const uintptr_t other = (uintptr_t)c->outputs[n].data;
        if (n != number && c->is_given[n] && other >= start && other - start < bytes)
            return "another output overlaps the memory for output ";
    }
    return NULL;
}

static void *allocate_output(void *context, int32_t number, const lw_tensor *layout) {
    call *c = context;
    lw_tensor *output = c->outputs + number;
    void *data = output->data;
    const char *fault = c->is_given[number] ? fault_of_given(c, number, layout) : NULL;
    if (fault) return c->fault = fault, c->output = c->signature->outputs[number].name, NULL;
    if (!data && (dense_bytes(layout) == SIZE_MAX || posix_memalign(&data, LW_CACHE_LINE, dense_bytes(layout))))
        return NULL;
    *output = *layout;
    return output->data = data;
}

static bool check_counts(const lw_signature *signature, int input_count, int output_count, lw_error *error) {
    char counts[96];
    snprintf(counts, sizeof counts, "%d inputs and %d outputs, not %d and %d", signature->input_count,
             signature->output_count, input_count, output_count);
    return (input_count == signature->input_count && output_count == signature->output_count) ||
           refuse(error, "ValueError", "the model has ", counts);
}

bool lw_call_function(lw_session *s, const char *name, const lw_tensor *inputs, int input_count, lw_tensor *outputs,
                      int output_count, lw_error *error) {
    lw_model *m = s->model;
    const function *f = find_function(m, name);
    if (!f) return refuse(error, "ValueError", "the package has no function ", name);
    if (!check_counts(&f->description->signature, input_count, output_count, error)) return false;
    bool is_given[output_count + 1];
    for (int n = 0; n < output_count; n++)
        if ((is_given[n] = outputs[n].data) && (unsigned)outputs[n].rank > LW_MOST_DIMENSIONS)
            return refuse(error, "ValueError", "there is an impossible rank for output ",
                          f->description->signature.outputs[n].name);

    call c = {&f->description->signature, inputs, outputs, is_given, NULL, NULL};
    const lw_invocation invocation = {&m->host, s->weights + f->first_weight, inputs, allocate_output, &c, m->threads};
    if (m->writes_weights) pthread_mutex_lock(&s->turn);
    bool went_well = is_unchanged(m, error) && f->invoke(&invocation, error) && is_unchanged(m, error);
    if (m->writes_weights) pthread_mutex_unlock(&s->turn);
    if (c.fault) went_well = refuse(error, "ValueError", c.fault, c.output);
    for (int n = 0; !went_well && n < output_count; n++)
        if (!is_given[n]) free(outputs[n].data), outputs[n].data = NULL;
    return went_well;
}

bool lw_call_model(lw_model *m, const lw_tensor *inputs, int input_count, lw_tensor *outputs, int output_count,
                   lw_error *error) {
    const lw_signature *signature = lw_signature_of(m);
    if (signature && !check_counts(signature, input_count, output_count, error)) return false;
    for (int n = 0; signature && n < output_count; n++) outputs[n].data = NULL;
    return lw_call_function(m->own, "forward", inputs, input_count, outputs, output_count, error);
}

lw_tensor lw_dense(void *data, lw_dtype dtype, int rank, const int64_t *shape) {
    lw_tensor tensor = {data, dtype, rank, {0}, {0}};
    int64_t stride = 1;
    for (int d = rank - 1; d >= 0 && rank <= LW_MOST_DIMENSIONS; stride *= shape[d--])
        tensor.shape[d] = shape[d], tensor.strides[d] = stride;
    return tensor;
}
