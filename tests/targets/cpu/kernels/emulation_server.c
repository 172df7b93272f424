/* The aarch64 side of emulation.py. Its arguments are a library, and the arena's descriptor, address and size.
 * It answers each line of its input with the function's address:
 *
 *     find NAME
 *     call NAME <eight arguments> <a count> <that many offsets of pages that must fault>
 */
#include <dlfcn.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

enum { PAGE = 4096, REGISTERS = 8 };
typedef void function(long, long, long, long, long, long, long, long);

static long number(void) {
    long value;
    if (scanf("%ld", &value) != 1) errx(1, "expected a number");
    return value;
}

static void protect(char *arena, const long *pages, long count, int protection) {
    for (long i = 0; i < count; i++)
        if (mprotect(arena + pages[i], PAGE, protection)) err(1, "mprotect");
}

static void call(function *called, char *arena) {
    long a[REGISTERS];
    for (int i = 0; i < REGISTERS; i++) a[i] = number();
    long count = number(), guards[count + 1];
    for (long i = 0; i < count; i++) guards[i] = number();
    protect(arena, guards, count, PROT_NONE);
    called(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]);
    protect(arena, guards, count, PROT_READ | PROT_WRITE);
}

int main(int argc, char **argv) {
    if (argc != 5) errx(2, "usage: server library descriptor address bytes");
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}); /* after a fault, qemu would dump the whole arena */
    void *library = dlopen(argv[1], RTLD_NOW);
    if (!library) errx(1, "%s", dlerror());
    char *arena = (char *)atol(argv[3]);
    if (mmap(arena, atol(argv[4]), PROT_READ | PROT_WRITE, MAP_SHARED, atoi(argv[2]), 0) != arena)
        errx(1, "cannot map the arena at its address");

    for (char command[8], name[64]; scanf("%7s %63s", command, name) == 2; fflush(stdout)) {
        function *found = dlsym(library, name);
        if (!found) errx(1, "%s", dlerror());
        if (!strcmp(command, "call")) call(found, arena);
        printf("%ld\n", (long)found);
    }
}
