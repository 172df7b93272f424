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

struct lw_model {
    unsigned char *file;
    uint64_t file_bytes;
    int descriptor;
    int64_t changed, written;           /* the file's times when it was last found whole */
    unsigned char ending[ENDING_BYTES]; /* of the zip's directory, which has the checksum of the manifest */
    member stored_weights;
    const lw_description *description;
    bool (*invoke)(const lw_invocation *, lw_error *);
    lw_host host;
    void **weights, *constants, *zeros;
    size_t constant_bytes, zero_bytes;
    int threads;
    pthread_mutex_t turn; /* for a model that writes to its buffers */
};

static bool refuse(lw_error *error, const char *kind, const char *message, const char *detail) {
    snprintf(error->kind, sizeof error->kind, "%s", kind);
    snprintf(error->message, sizeof error->message, "%s%s", message, detail);
    return false;
}

#define DAMAGED(message, detail) refuse(error, "PackageError", message, detail)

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

/* Mapped weights follow their file, so nobody may have written into it. It may have been renamed, deleted or touched. */
static bool is_unchanged(lw_model *m, lw_error *error) {
    struct stat status;
    unsigned char ending[ENDING_BYTES];
    bool is_whole = fstat(m->descriptor, &status) == 0 && (uint64_t)status.st_size == m->file_bytes;
    if (is_whole && nanoseconds(status.st_ctim) != __atomic_load_n(&m->changed, __ATOMIC_RELAXED)) {
        is_whole = read_ending(m, ending) && !memcmp(ending, m->ending, ENDING_BYTES);
        if (is_whole && nanoseconds(status.st_mtim) != __atomic_load_n(&m->written, __ATOMIC_RELAXED))
            is_whole = !m->description->writes_weights && is_intact(&m->stored_weights);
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

static bool check_format(const lw_model *m, lw_error *error) {
    member manifest;
    char start[32] = {0};
    int format = 0;
    if (!read_member(m, "manifest.json", &manifest, error)) return false;
    memcpy(start, manifest.data, manifest.bytes < sizeof start ? manifest.bytes : sizeof start - 1);
    sscanf(start, " { \"format\" : %9d", &format);
    return (format >= 1 && format <= LW_PACKAGE_FORMAT) ||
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

static bool find_library(const lw_model *m, member *library, lw_error *error) {
    static const char *const TARGETS[] = {"avx512", "avx2", "neon", "baseline"};
    struct utsname system;
    uname(&system);
    for (size_t n = 0; n < sizeof TARGETS / sizeof *TARGETS; n++) {
        char name[128];
        snprintf(name, sizeof name, "libraries/%s/%s/0.so", system.machine, TARGETS[n]);
        if (can_run(TARGETS[n]) && find_member(m, name, library)) return read_member(m, name, library, error);
    }
    return DAMAGED("the package has no library that this CPU can run, which is ", system.machine);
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
    return memory == MAP_FAILED ? NULL : memory;
}

static bool freeze(lw_model *m, void *handle, lw_error *error) {
    int64_t (*constant_bytes)(void) = dlsym(handle, "lw_constant_bytes");
    bool (*fill)(const lw_invocation *, lw_error *) = dlsym(handle, "lw_freeze");
    if (!constant_bytes || !fill) return true;
    m->constant_bytes = (size_t)constant_bytes() + 1;
    void *memory = map_zeros(m->constant_bytes);
    if (!memory) return refuse(error, "MemoryError", "not enough memory", "");
    madvise(memory, m->constant_bytes, MADV_HUGEPAGE);
    m->weights[m->description->weight_count] = m->constants = memory;
    return fill(&(lw_invocation){&m->host, m->weights, .threads = m->threads}, error);
}

static bool load(lw_model *m, lw_error *error) {
    member library, weights;
    if (!check_format(m, error)) return false;
    if (find_member(m, "inductor/model.so", &library))
        return DAMAGED("the package was built by the inductor backend, so it needs Python and torch", "");
    if (!find_library(m, &library, error)) return false;
    if (!read_member(m, "weights.safetensors", &weights, error)) return false;
    m->stored_weights = weights;
    void *handle = load_library(&library);
    const char *reason = handle ? NULL : dlerror();
    if (!handle) return DAMAGED("cannot load the package's library: ", reason ? reason : strerror(errno));

    const lw_description *(*describe)(void) = dlsym(handle, "lw_describe");
    void (*default_host)(lw_host *) = dlsym(handle, "lw_default_host");
    if (!describe || !default_host || !(m->invoke = dlsym(handle, "lw_invoke")))
        return DAMAGED("the package's library is not one of Lampwork's", "");
    default_host(&m->host);
    m->description = describe();
    if (m->description->needs_torch) return DAMAGED("the package runs operators in torch, so it needs Python", "");
    if (weights.bytes != (uint64_t)m->description->weights_bytes || (uintptr_t)weights.data % 16)
        return DAMAGED("the package's weights are not as they were written", "");
    if (!(m->weights = calloc(m->description->weight_count + 1, sizeof *m->weights)))
        return refuse(error, "MemoryError", "not enough memory", "");
    int64_t (*zero_bytes)(void) = dlsym(handle, "lw_zero_bytes");
    if (!(m->zeros = map_zeros(m->zero_bytes = (size_t)(zero_bytes ? zero_bytes() : 0) + 1)))
        return refuse(error, "MemoryError", "not enough memory", "");
    for (int n = 0; n < m->description->weight_count; n++) {
        const int64_t offset = m->description->weight_offsets[n];
        m->weights[n] = offset < 0 ? (char *)m->zeros + ~offset : (void *)(weights.data + offset);
    }
    return freeze(m, handle, error);
}

lw_model *lw_open(const char *path, int threads, lw_error *error) {
    lw_model *m = calloc(1, sizeof *m);
    if (!m) return refuse(error, "MemoryError", "not enough memory", ""), NULL;
    m->threads = choose_threads(threads);
    pthread_mutex_init(&m->turn, NULL);
    if (map_file(m, path, error) && load(m, error)) return m;
    lw_close(m);
    return NULL;
}

void lw_close(lw_model *m) {
    if (!m) return;
    if (m->descriptor >= 0) close(m->descriptor);
    if (m->file) munmap(m->file, m->file_bytes);
    if (m->constants) munmap(m->constants, m->constant_bytes);
    if (m->zeros) munmap(m->zeros, m->zero_bytes);
    pthread_mutex_destroy(&m->turn);
    free(m->weights);
    free(m);
}

/* ---- Calling ---- */

const lw_signature *lw_signature_of(const lw_model *m) { return &m->description->signature; }

static void *allocate_output(void *outputs, int32_t number, const lw_tensor *layout) {
    lw_tensor *output = (lw_tensor *)outputs + number;
    size_t bytes = layout->dtype & 0xff;
    for (int d = 0; d < layout->rank; d++)
        if (__builtin_mul_overflow(bytes, layout->shape[d], &bytes)) return NULL;
    *output = *layout;
    return posix_memalign(&output->data, LW_CACHE_LINE, bytes) ? NULL : output->data;
}

bool lw_call_model(lw_model *m, const lw_tensor *inputs, int input_count, lw_tensor *outputs, int output_count,
                   lw_error *error) {
    const lw_signature *signature = lw_signature_of(m);
    if (input_count != signature->input_count || output_count != signature->output_count) {
        char counts[96];
        snprintf(counts, sizeof counts, "%d inputs and %d outputs, not %d and %d", signature->input_count,
                 signature->output_count, input_count, output_count);
        return refuse(error, "ValueError", "the model has ", counts);
    }
    for (int n = 0; n < output_count; n++) outputs[n].data = NULL;
    const lw_invocation invocation = {&m->host, m->weights, inputs, allocate_output, outputs, m->threads};
    if (m->description->writes_weights) pthread_mutex_lock(&m->turn);
    const bool went_well = is_unchanged(m, error) && m->invoke(&invocation, error) && is_unchanged(m, error);
    if (m->description->writes_weights) pthread_mutex_unlock(&m->turn);
    for (int n = 0; !went_well && n < output_count; n++) free(outputs[n].data), outputs[n].data = NULL;
    return went_well;
}

lw_tensor lw_dense(void *data, lw_dtype dtype, int rank, const int64_t *shape) {
    lw_tensor tensor = {data, dtype, rank, {0}, {0}};
    int64_t stride = 1;
    for (int d = rank - 1; d >= 0 && rank <= LW_MOST_DIMENSIONS; stride *= shape[d--])
        tensor.shape[d] = shape[d], tensor.strides[d] = stride;
    return tensor;
}
