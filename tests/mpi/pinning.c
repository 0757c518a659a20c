/* Long messages from memory that an adapter has to pin. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>

/* libfabric has a macro of that name. */
#undef count_of
#include "check.h"

enum { PAGE = 4096, LEN = 16 * PAGE, BLOCK = 4 << 20 };

/* Filling every byte of a block anew would take most of the time. */
static void collective(bool is_alltoall)
{
    char *pattern = filled(0, BLOCK + size * size), *out = malloc((size_t)size * BLOCK);
    char *all = malloc((size_t)size * BLOCK);
    for (int to = 0; to < (is_alltoall ? size : 1); to++) memcpy(out + to * BLOCK, pattern + rank * size + to, BLOCK);
    (is_alltoall ? MPI_Alltoall : MPI_Allgather)(out, BLOCK, MPI_BYTE, all, BLOCK, MPI_BYTE, WORLD);
    for (int from = 0; from < size; from++)
        CHECK(memcmp(all + from * BLOCK, pattern + from * size + is_alltoall * rank, BLOCK) == 0);
}

static void alltoall(void)
{
    collective(true);
}

static void allgather(void)
{
    collective(false);
}

/* Both ranks send and receive new bytes through `buffer`, twice: the second time finds it in the cache. */
static void use(char *buffer)
{
    static int seed;
    for (int turn = 0; turn < 4; turn++, seed++) {
        for (int at = 0; at < LEN && rank == turn % 2; at++) buffer[at] = byte_of(seed, at);
        if (rank == turn % 2) MPI_Send(buffer, LEN, MPI_BYTE, 1 - rank, 0, WORLD);
        else MPI_Recv(buffer, LEN, MPI_BYTE, 1 - rank, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(holds(buffer, seed, LEN));
    }
}

static char *map(char *at, size_t len, int file)
{
    int flags = (at ? MAP_FIXED : 0) | (file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
    char *mapped = mmap(at, len, PROT_READ | PROT_WRITE, flags, file, 0);
    CHECK(mapped != MAP_FAILED);
    return mapped;
}

static void replace_private_pages(char *buffer)
{
    use(buffer);
    CHECK(munmap(buffer, LEN) == 0), use(map(buffer, LEN, -1));
    CHECK(syscall(SYS_munmap, buffer + 3 * PAGE, PAGE) == 0), map(buffer + 3 * PAGE, PAGE, -1), use(buffer);
    map(buffer + LEN - PAGE, PAGE, -1), use(buffer);
    CHECK(syscall(SYS_mremap, map(NULL, LEN, -1), LEN, LEN, MREMAP_MAYMOVE | MREMAP_FIXED, buffer) == (long)buffer);
    use(buffer);
    CHECK(syscall(SYS_mremap, buffer, LEN, LEN, MREMAP_MAYMOVE | MREMAP_FIXED, map(NULL, LEN, -1)) != -1);
    use(map(buffer, LEN, -1));
    CHECK(madvise(buffer + PAGE, PAGE, MADV_DONTNEED) == 0), use(buffer);
}

/* It leaves malloc some room first, so that the buffer stays at the top. */
static void replace_the_heap(void)
{
    free(malloc(LEN));
    char *buffer = sbrk(LEN);
    use(buffer);
    CHECK(sbrk(-LEN) == buffer + LEN && sbrk(LEN) == buffer), use(buffer);
}

static void replace_shared_pages(char *buffer)
{
    for (int round = 0; round < 2; round++) {
        int segment = shmget(IPC_PRIVATE, LEN, 0600);
        CHECK(munmap(buffer, LEN) == 0 && shmat(segment, buffer, 0) == buffer && shmctl(segment, IPC_RMID, NULL) == 0);
        use(buffer);
        CHECK(shmdt(buffer) == 0);
    }
    int file = memfd_create("buffer", 0);
    CHECK(ftruncate(file, LEN) == 0), use(map(buffer, LEN, file));
    CHECK(fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, PAGE, PAGE) == 0), use(buffer);
}

/* The other userfaultfd asks for no events, so nobody has to read it. */
static void replace_pages_that_another_watches(char *buffer)
{
    int other = syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY);
    struct uffdio_register range = {.range = {(uintptr_t)buffer, LEN}, .mode = UFFDIO_REGISTER_MODE_WP};
    CHECK(ioctl(other, UFFDIO_API, &(struct uffdio_api){.api = UFFD_API}) == 0);
    for (int round = 0; round < 2; round++) {
        map(buffer, LEN, -1);
        CHECK(ioctl(other, UFFDIO_REGISTER, &range) == 0), use(buffer);
    }
}

static void replaced(void)
{
    replace_private_pages(map(NULL, LEN, -1));
    replace_the_heap();
    replace_shared_pages(map(NULL, LEN, -1));
    replace_pages_that_another_watches(map(NULL, LEN, -1));
}

static void hook_by_open_mpi(void)
{
    int (*open_framework)(void *, int) = dlsym(RTLD_DEFAULT, "mca_base_framework_open");
    CHECK(open_framework(dlsym(RTLD_DEFAULT, "opal_memory_base_framework"), 0) == 0);
}

static void hook_by_libfabric(void)
{
    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    hints->fabric_attr->prov_name = "verbs", hints->ep_attr->type = FI_EP_MSG, hints->domain_attr->mr_mode = ~3;
    CHECK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info) == 0);
    CHECK(fi_fabric(info->fabric_attr, &fabric, NULL) == 0 && fi_domain(fabric, info, &domain, NULL) == 0);
}

/* The first must really change libc's code; libfabric holds back when it comes second. The ranks skip the
 * destructors, in which the two undo each other. */
static void with_hooks(void (*first)(void), void (*second)(void))
{
    char before[16], *code = dlsym(RTLD_DEFAULT, "munmap");
    memcpy(before, code, sizeof before), first();
    CHECK(memcmp(before, code, sizeof before) != 0);
    replaced();
    second();
    replaced();
    _exit(MPI_Finalize());
}

static void hooks_of_libfabric_first(void)
{
    with_hooks(hook_by_libfabric, hook_by_open_mpi);
}

static void hooks_of_open_mpi_first(void)
{
    with_hooks(hook_by_open_mpi, hook_by_libfabric);
}

int main(int argc, char **argv)
{
    const case_t cases[] = {CASE(alltoall), CASE(allgather), CASE(replaced), CASE(hooks_of_libfabric_first),
                            CASE(hooks_of_open_mpi_first)};
    return run_case(argc, argv, cases, COUNT(cases));
}
