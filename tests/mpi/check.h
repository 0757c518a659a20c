/* What the MPI test programs share. Each runs the case that its first argument names. */
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))

static int rank, size;

static inline void fail(const char *file, int line, const char *condition)
{
    fprintf(stderr, "rank %d, %s:%d: %s\n", rank, file, line, condition);
    MPI_Abort(WORLD, 3);
}

/* Inline, eager in one piece and in several, and rendezvous by each default method. */
static const int lengths[] = {0, 8, 1000, 9000, 70000, 300000};
#define LONGEST 300000

static inline char byte_of(int seed, int at)
{
    return (char)(((unsigned)at * 2654435761u >> 13) + (unsigned)seed);
}

static inline char *filled(int seed, int len)
{
    char *bytes = malloc((size_t)len + 1);
    for (int at = 0; at < len; at++) bytes[at] = byte_of(seed, at);
    return bytes;
}

static inline bool holds(const char *bytes, int seed, int len)
{
    for (int at = 0; at < len; at++)
        if (bytes[at] != byte_of(seed, at)) return false;
    return true;
}

static inline int count_of(const MPI_Status *status)
{
    int count;
    MPI_Get_count(status, MPI_BYTE, &count);
    return count;
}

static inline int class_of(int code)
{
    MPI_Error_class(code, &code);
    return code;
}

/* Ranks that must stay outside MPI signal each other through files in the directory TEST_FLAGS. */
static inline const char *flag_path(const char *name)
{
    static char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("TEST_FLAGS"), name);
    return path;
}

static inline void raise_flag(const char *name)
{
    CHECK(fclose(fopen(flag_path(name), "w")) == 0);
}

static inline void await_flag(const char *name)
{
    while (access(flag_path(name), F_OK) != 0) usleep(1000);
}

typedef struct {
    const char *name;
    void (*run)(void);
} case_t;
#define CASE(name)                                                                                                     \
    {                                                                                                                  \
#name, name                                                                                                    \
    }

/* A second argument asks for MPI_THREAD_MULTIPLE. */
static inline int run_case(int argc, char **argv, const case_t *cases, int count)
{
    int wanted = argc > 2 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, provided;
    MPI_Init_thread(&argc, &argv, wanted, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    CHECK(argc > 1 && provided == wanted);
    while (count > 0 && strcmp(cases[count - 1].name, argv[1]) != 0) count--;
    CHECK(count > 0);
    cases[count - 1].run();
    return MPI_Finalize();
}
