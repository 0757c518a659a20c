/* Requests, and the inline short cuts that start and free them. request.c has the rest. */
#ifndef ESTAFET_REQUEST_H
#define ESTAFET_REQUEST_H

#include "pml.h"

#pragma GCC visibility push(hidden)

typedef struct request_t {
    ompi_request_t super;
    estafet_callback callback;
    /* The caller until it frees the request, and the engine until it calls back. */
    int32_t owners;
    /* It is counted in `collective_requests`. */
    bool is_collective;
    /* Its caller has begun to free it while it is active. */
    bool is_abandoned;
    struct request_t *next_spare;
    /* That of a buffer in GPU memory, while the engine has it. */
    staging_t *staging;
} request_t;

/* What a persistent request does each time. */
typedef struct {
    int (*launch)(request_t *request, data_t data, place_t place, route_t route, send_mode_t mode);
    data_t data;
    place_t place;
    route_t route;
    send_mode_t mode;
} plan_t;

typedef struct {
    request_t request;
    plan_t plan;
} persistent_t;

/* Freed requests. */
typedef struct {
    request_t *first;
    /* How many more it takes. */
    size_t room;
} spares_t;

/* Those of a program without threads, and otherwise those of each thread. */
extern spares_t process_spares;
extern __thread spares_t thread_spares;
/* Until one has, a wait for many need not keep looking at them all. Relaxed: waits look again. */
extern bool a_request_has_failed;

int requests_init(void);
void requests_fini(void);
int new_persistent(ompi_communicator_t *comm, const plan_t *plan, ompi_request_t **out);
int start_requests(size_t count, ompi_request_t **list);
void finish_request(request_t *request, int error);

request_t *allocate_request(void);
int free_request(ompi_request_t **handle);
void release_comm(ompi_communicator_t *comm);

/* A session can bring threads to a program that has had none. */
ALWAYS_INLINE spares_t *own_spares(void)
{
    return opal_uses_threads ? &thread_spares : &process_spares;
}

ALWAYS_INLINE request_t *activate(request_t *request, ompi_communicator_t *comm)
{
    request->super.req_complete = REQUEST_PENDING;
    request->super.req_complete_cb = NULL;
    request->super.req_state = OMPI_REQUEST_ACTIVE;
    request->super.req_status.MPI_ERROR = MPI_SUCCESS;
    request->super.req_comm = comm;
    request->owners = 1;
    return request;
}

/* Like new_request, when there is a spare one. */
ALWAYS_INLINE request_t *reuse_request(spares_t *spares, ompi_communicator_t *comm)
{
    request_t *request = spares->first;
    spares->first = request->next_spare;
    spares->room++;
    if (spares == &process_spares) ((opal_object_t *)comm)->obj_reference_count++;
    else retain(comm);
    return activate(request, comm);
}

/* An active request that only its caller owns, or null without memory. */
ALWAYS_INLINE request_t *new_request(ompi_communicator_t *comm)
{
    spares_t *spares = own_spares();
    if (spares->first != NULL) return reuse_request(spares, comm);
    request_t *request = allocate_request();
    if (request == NULL) return NULL;
    retain(comm);
    return activate(request, comm);
}

ALWAYS_INLINE bool is_ours(const ompi_request_t *handle)
{
    return handle->req_free == free_request;
}

/* Frees a request the short way, if it is a plain one of ours that has been seen complete. */
ALWAYS_INLINE bool recycle(spares_t *spares, ompi_request_t *handle)
{
    request_t *request = (request_t *)handle;
    ompi_communicator_t *comm = handle->req_comm;
    /* Acquire, with the release of the engine's share. */
    if (!is_ours(handle) || __atomic_load_n(&request->owners, __ATOMIC_ACQUIRE) != 1 || handle->req_persistent ||
        handle->req_f_to_c_index != MPI_UNDEFINED || spares->room == 0)
        return false;
    request->next_spare = spares->first;
    spares->first = request;
    spares->room--;
    if (spares == &process_spares && ((opal_object_t *)comm)->obj_reference_count > 1)
        ((opal_object_t *)comm)->obj_reference_count--;
    else release_comm(comm);
    return true;
}

ALWAYS_INLINE void add_owner(request_t *request)
{
    /* Relaxed: the caller is an owner already. */
    if (opal_uses_threads) __atomic_add_fetch(&request->owners, 1, __ATOMIC_RELAXED);
    else request->owners++;
}

/* Makes the engine an owner of the request. Pass the engine's result to check_started. */
ALWAYS_INLINE estafet_callback *begin_operation(request_t *request, int64_t tag, staging_t *staging)
{
    if (UNLIKELY(staging != NULL)) {
        request->staging = staging;
        request->callback.record = NULL;
    }
    request->is_collective = is_collective_tag(tag);
    if (request->is_collective) __atomic_add_fetch(&collective_requests, 1, __ATOMIC_RELAXED);
    /* A persistent request may be restarted while its last callback is still on the way out. */
    if (UNLIKELY(request->super.req_persistent)) add_owner(request);
    else request->owners = 2;
    return &request->callback;
}

/* A request that the engine has refused ends here, with that error. */
ALWAYS_INLINE void check_started(request_t *request, estafet_code code)
{
    if (UNLIKELY(code != ESTAFET_OK)) request->callback.run(&request->callback, &(estafet_status){.code = code});
}

/* Gives the caller the request, unless its launch has failed. */
ALWAYS_INLINE int return_request(request_t *request, int error, ompi_request_t **out)
{
    ompi_request_t *handle = &request->super;
    if (LIKELY(error == OMPI_SUCCESS)) *out = handle;
    else free_request(&handle);
    return error;
}

#pragma GCC visibility pop

#endif
