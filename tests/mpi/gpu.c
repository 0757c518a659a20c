/* Buffers in the memory of the mock GPU of libcuda.c. */
#include "check.h"

int cuMemAlloc(void **address, size_t len);
int cuMemcpy(void *into, const void *from, size_t len);
extern size_t mock_pointer_checks, mock_longest_copy;

#define OTHER (rank ^ 1)
#define HUGE_LEN (5 << 20)

static char *on_gpu(int seed, int len)
{
    void *gpu;
    char *bytes = filled(seed, len);
    CHECK(cuMemAlloc(&gpu, (size_t)len) == 0 && cuMemcpy(gpu, bytes, (size_t)len) == 0);
    free(bytes);
    return gpu;
}

static char *fetched(const char *gpu, int len)
{
    char *bytes = malloc((size_t)len + 1);
    cuMemcpy(bytes, gpu, (size_t)len);
    return bytes;
}

static bool gpu_holds(const char *gpu, int seed, int len)
{
    char *bytes = fetched(gpu, len);
    const bool is_right = holds(bytes, seed, len);
    free(bytes);
    return is_right;
}

static void exchange(int len)
{
    char *out = on_gpu(rank, len), *in = on_gpu(9, len + 100), *host = filled(7, len);
    MPI_Request requests[2];
    MPI_Status status;
    MPI_Message message;
    /* A receive that is longer than its message leaves the rest alone. */
    MPI_Sendrecv(out, len, MPI_BYTE, OTHER, 0, in, len + 100, MPI_BYTE, OTHER, 0, WORLD, &status);
    CHECK(count_of(&status) == len && gpu_holds(in, OTHER, len) && fetched(in, len + 1)[len] == byte_of(9, len));

    MPI_Isend(host, len, MPI_BYTE, OTHER, 1, WORLD, requests);
    MPI_Mprobe(OTHER, 1, WORLD, &message, MPI_STATUS_IGNORE);
    MPI_Mrecv(in, len, MPI_BYTE, &message, MPI_STATUS_IGNORE);
    MPI_Wait(requests, MPI_STATUS_IGNORE);
    CHECK(gpu_holds(in, 7, len));

    MPI_Bsend(out, len, MPI_BYTE, OTHER, 2, WORLD);
    MPI_Recv(host, len, MPI_BYTE, MPI_ANY_SOURCE, 2, WORLD, MPI_STATUS_IGNORE);
    CHECK(holds(host, OTHER, len));

    /* With itself, and twice through the same requests. */
    MPI_Recv_init(in, len, MPI_BYTE, rank, 3, WORLD, requests);
    MPI_Ssend_init(out, len, MPI_BYTE, rank, 3, WORLD, requests + 1);
    for (int round = 0; round < 2; round++) {
        cuMemcpy(in, host, (size_t)len);
        MPI_Startall(2, requests);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        CHECK(gpu_holds(in, rank, len));
    }
    MPI_Request_free(requests), MPI_Request_free(requests + 1);
}

static void strided(int count, int block)
{
    const int len = 2 * count * block;
    char *out = on_gpu(rank, len), *in = on_gpu(9, len);
    MPI_Datatype halves;
    MPI_Request requests[2];
    MPI_Type_vector(count, block, 2 * block, MPI_BYTE, &halves);
    MPI_Type_commit(&halves);
    MPI_Irecv(in, 1, halves, OTHER, 4, WORLD, requests);
    MPI_Isend(out, 1, halves, OTHER, 4, WORLD, requests + 1);
    MPI_Type_free(&halves);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    const char *got = fetched(in, len);
    for (int at = 0; at < len; at++) CHECK(got[at] == byte_of(at / block % 2 ? 9 : OTHER, at));
}

static void messages(void)
{
    MPI_Buffer_attach(malloc(4 * HUGE_LEN), 4 * HUGE_LEN);
    for (int i = 0; i < COUNT(lengths); i++) exchange(lengths[i]);
    exchange(HUGE_LEN);
    strided(1000, 12);
    strided(7, 200001);
    /* It has been copied in parts. */
    CHECK(mock_longest_copy > 0 && mock_longest_copy <= HUGE_LEN / 4);
}

static void collectives(void)
{
    enum { MANY = 100000 };
    char *bytes = on_gpu(rank, MANY), *all = on_gpu(9, MANY * size);
    /* Only one rank's buffer is on the GPU. */
    char *mixed = rank == 1 ? bytes : filled(rank, MANY);
    MPI_Allgather(mixed, MANY, MPI_BYTE, all, MANY, MPI_BYTE, WORLD);
    for (int from = 0; from < size; from++) CHECK(gpu_holds(all + from * MANY, from, MANY));
    MPI_Bcast(mixed, MANY, MPI_BYTE, 0, WORLD);
    CHECK(gpu_holds(mixed, 0, MANY));

    int *numbers = malloc(MANY * sizeof(int)), *gpu = (int *)on_gpu(0, MANY * sizeof(int));
    for (int i = 0; i < MANY; i++) numbers[i] = i + rank;
    cuMemcpy(gpu, numbers, MANY * sizeof(int));
    MPI_Allreduce(MPI_IN_PLACE, gpu, MANY, MPI_INT, MPI_SUM, WORLD);
    cuMemcpy(numbers, gpu, MANY * sizeof(int));
    for (int i = 0; i < MANY; i++) CHECK(numbers[i] == size * i + size * (size - 1) / 2);
}

/* The window is in host memory. */
static void one_sided(void)
{
    enum { LEN = 70000 };
    MPI_Win window;
    char *exposed = filled(rank, LEN), *gpu = on_gpu(9, LEN);
    MPI_Win_create(exposed, LEN, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Get(gpu, LEN, MPI_BYTE, OTHER, 0, LEN, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    MPI_Accumulate(gpu, LEN, MPI_BYTE, rank, 0, LEN, MPI_BYTE, MPI_REPLACE, window);
    MPI_Win_fence(0, window);
    CHECK(gpu_holds(gpu, OTHER, LEN) && holds(exposed, OTHER, LEN));
    MPI_Win_free(&window);
}

/* Each buffer in host memory is looked up once. */
static void host_memory(void)
{
    static char out[LONGEST], in[LONGEST];
    for (int i = 1; i < COUNT(lengths); i++) {
        const size_t before = mock_pointer_checks;
        MPI_Request request;
        MPI_Irecv(in, lengths[i], MPI_BYTE, OTHER, 0, WORLD, &request);
        MPI_Send(out, lengths[i], MPI_BYTE, OTHER, 0, WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Isend(out, lengths[i], MPI_BYTE, OTHER, 0, WORLD, &request);
        MPI_Recv(in, lengths[i], MPI_BYTE, OTHER, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(mock_pointer_checks - before == 4);
    }
}

static void everything(void)
{
    messages(), collectives(), one_sided(), host_memory();
}

int main(int argc, char **argv)
{
    const case_t cases[] = {CASE(messages), CASE(everything)};
    return run_case(argc, argv, cases, COUNT(cases));
}
