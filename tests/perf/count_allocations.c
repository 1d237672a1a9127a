/*
 * Preloaded into penstockd. Counts heap allocations in the file that $ALLOCATION_COUNT names. Left
 * out are the threads that serve RPC, a drive's supervisor, which a slow answer wakes, and the maintenance
 * thread, which looks at pools and pending calls by the clock, whatever the I/O.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *old, size_t size);
void *__libc_memalign(size_t align, size_t size);

static uint64_t *counter;

__attribute__((constructor)) static void start(void)
{
    int fd = open(getenv("ALLOCATION_COUNT"), O_RDWR);

    counter = mmap(NULL, sizeof(*counter), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
}

static void *counted(void *memory)
{
    char thread[16];

    prctl(PR_GET_NAME, thread);
    if (counter && strncmp(thread, "rpc", 3) != 0 && strcmp(thread, "nvme") != 0 &&
        strcmp(thread, "maintenance") != 0) {
        __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED);
    }
    return memory;
}

void *malloc(size_t size) { return counted(__libc_malloc(size)); }
void *calloc(size_t count, size_t size) { return counted(__libc_calloc(count, size)); }
void *realloc(void *old, size_t size) { return counted(__libc_realloc(old, size)); }

int posix_memalign(void **memory, size_t align, size_t size)
{
    *memory = counted(__libc_memalign(align, size));
    return *memory ? 0 : ENOMEM;
}
