/* Requests, and the inline short cuts that start and free them. request.c has the rest. */
#ifndef PML_ESTAFET_REQUEST_H
#define PML_ESTAFET_REQUEST_H

#include "pml_estafet.h"

#pragma GCC visibility push(hidden)

typedef struct request_t {
    ompi_request_t super;
    estafet_callback callback;
    /* The caller until it frees the request, and the engine until it calls back. */
    int32_t owners;
    /* It is counted in `collective_requests`. */
    bool is_collective;
    struct request_t *next_spare;
    estafet_buffer buffer;
} request_t;

/* What a persistent request does each time. */
typedef struct {
    request_t request;
    int (*launch)(request_t *request, data_t data, route_t route, mca_pml_base_send_mode_t mode);
    data_t data;
    route_t route;
    mca_pml_base_send_mode_t mode;
} persistent_t;

/* Freed requests, in a program without threads. With threads, the host's free list serves. */
extern request_t *spare_requests;
/* Until one has, a wait for many need not keep looking at them all. Relaxed: waits look again. */
extern bool a_request_has_failed;

int requests_init(void);
void requests_fini(void);
int new_persistent(ompi_communicator_t *comm, const persistent_t *plan, ompi_request_t **out);
int start_requests(size_t count, ompi_request_t **list);
void finish_request(request_t *request, int error);

request_t *allocate_request(void);
int free_request(ompi_request_t **handle);
/* Only the requests that may become spare ones have it in their callback. */
bool record_success(estafet_callback *callback, uint32_t source, int64_t tag, size_t len);

ALWAYS_INLINE request_t *activate(request_t *request, ompi_communicator_t *comm)
{
    request->super.req_complete = REQUEST_PENDING;
    request->super.req_complete_cb = NULL;
    request->super.req_state = OMPI_REQUEST_ACTIVE;
    request->super.req_status.MPI_ERROR = MPI_SUCCESS;
    request->super.req_mpi_object.comm = comm;
    request->owners = 1;
    return request;
}

/* A session can bring threads to a program that has had none. */
ALWAYS_INLINE bool has_spare_request(void)
{
    return OPAL_LIKELY(spare_requests != NULL && !opal_using_threads());
}

/* Like new_request, when there is a spare one. */
ALWAYS_INLINE request_t *reuse_request(ompi_communicator_t *comm)
{
    request_t *request = spare_requests;
    spare_requests = request->next_spare;
    ((opal_object_t *)comm)->obj_reference_count++;
    return activate(request, comm);
}

/* An active request that only its caller owns. */
ALWAYS_INLINE request_t *new_request(ompi_communicator_t *comm)
{
    if (has_spare_request()) return reuse_request(comm);
    request_t *request = allocate_request();
    if (request == NULL) return NULL;
    OBJ_RETAIN(comm);
    return activate(request, comm);
}

/* Frees a request the short way, if it is a plain one of ours that has ended, in a program without threads. */
ALWAYS_INLINE bool recycle(ompi_request_t *handle)
{
    request_t *request = (request_t *)handle;
    opal_object_t *comm = (opal_object_t *)handle->req_mpi_object.comm;
    if (handle->req_free != free_request || request->owners != 1 || request->callback.record == NULL ||
        handle->req_f_to_c_index != MPI_UNDEFINED || comm->obj_reference_count == 1 || opal_using_threads())
        return false;
    comm->obj_reference_count--;
    request->next_spare = spare_requests;
    spare_requests = request;
    return true;
}

/* Makes the engine an owner of the request, and of its buffer. Pass the engine's result to check_started. */
ALWAYS_INLINE estafet_callback *begin_operation(request_t *request, int64_t tag)
{
    request->is_collective = is_collective_tag(tag);
    if (request->is_collective) __atomic_add_fetch(&collective_requests, 1, __ATOMIC_RELAXED);
    /* A persistent request may be restarted while its last callback is still on the way out. */
    if (OPAL_UNLIKELY(request->super.req_persistent)) OPAL_THREAD_ADD_FETCH32(&request->owners, 1);
    else request->owners = 2;
    return &request->callback;
}

/* A request that the engine has refused ends here, with that error. */
ALWAYS_INLINE void check_started(request_t *request, estafet_code code)
{
    if (OPAL_UNLIKELY(code != ESTAFET_OK)) request->callback.run(&request->callback, &(estafet_status){.code = code});
}

/* Gives the caller the request, unless its launch has failed. */
ALWAYS_INLINE int return_request(request_t *request, int error, ompi_request_t **out)
{
    ompi_request_t *handle = &request->super;
    if (OPAL_LIKELY(error == OMPI_SUCCESS)) *out = handle;
    else ompi_request_free(&handle);
    return error;
}

#pragma GCC visibility pop

#endif
