/* Requests. One may be freed while it is active, and restarted from its own completion callback. */
#include "request.h"

#include "ompi/errhandler/errcode-internal.h"
#include "opal/runtime/opal.h"

#define REQUESTS_PER_ALLOCATION 64
#define FREED_PER_POLL 16

request_t *spare_requests;
bool a_request_has_failed;
static opal_free_list_t requests;
static bool requests_exist;
static unsigned freed_while_active;

__attribute__((noinline)) request_t *allocate_request(void)
{
    request_t *request = (request_t *)opal_free_list_get(&requests);
    if (request != NULL && !opal_using_threads()) request->callback.record = record_success;
    return request;
}

static __attribute__((noinline)) void destroy(request_t *request)
{
    ompi_communicator_t *comm = request->super.req_mpi_object.comm;
    OMPI_REQUEST_FINI(&request->super);
    if (request->super.req_persistent) {
        OBJ_RELEASE(((persistent_t *)request)->data.type);
        OBJ_DESTRUCT(request);
        free(request);
    } else {
        opal_free_list_return(&requests, &request->super.super);
    }
    OBJ_RELEASE(comm);
}

ALWAYS_INLINE void release_request(request_t *request)
{
    /* Acquire and release, with the other owner's. A sole owner has nobody to race with. */
    if (!opal_using_threads() ? --request->owners == 0
                              : __atomic_load_n(&request->owners, __ATOMIC_ACQUIRE) == 1 ||
                                    __atomic_sub_fetch(&request->owners, 1, __ATOMIC_ACQ_REL) == 0)
        destroy(request);
}

int free_request(ompi_request_t **handle)
{
    ompi_request_t *request = *handle;
    *handle = MPI_REQUEST_NULL;
    if (recycle(request)) return OMPI_SUCCESS;
    const bool is_active = !REQUEST_COMPLETE(request);
    release_request((request_t *)request);
    /* Only a poll runs the callbacks that release such requests, and this program may never wait. */
    if (is_active && __atomic_add_fetch(&freed_while_active, 1, __ATOMIC_RELAXED) % FREED_PER_POLL == 0)
        estafet_poll(endpoint);
    return OMPI_SUCCESS;
}

static int cancel_request(ompi_request_t *request, int complete)
{
    (void)complete;
    if (REQUEST_COMPLETE(request) || endpoint == NULL) return OMPI_SUCCESS;
    estafet_cancel(endpoint, ((request_t *)request)->callback.request);
    /* The host's own components count on a cancelled receive being complete at once. */
    estafet_poll(endpoint);
    return OMPI_SUCCESS;
}

ALWAYS_INLINE void complete(request_t *request, int error)
{
    request->super.req_status.MPI_ERROR = error;
    if (OPAL_UNLIKELY(error != MPI_SUCCESS)) __atomic_store_n(&a_request_has_failed, true, __ATOMIC_RELAXED);
    opal_atomic_wmb();
    ompi_request_complete(&request->super, true);
}

/* Ends a request that the engine was never given. */
void finish_request(request_t *request, int error)
{
    request->super.req_status = ompi_status_empty;
    complete(request, error);
}

static void request_ended(estafet_callback *callback, const estafet_status *status)
{
    request_t *request = CONTAINER(callback, request_t, callback);
    if (finalizing) return;
    if (request->is_collective) {
        request->is_collective = false;
        __atomic_sub_fetch(&collective_requests, 1, __ATOMIC_RELAXED);
        note_collective_message();
    }
    close_buffer(&request->buffer, status->code);
    complete(request, report(status, &request->super.req_status));
    release_request(request);
}

/* What request_ended comes to in a program without threads, when nobody is to be told. */
bool record_success(estafet_callback *callback, uint32_t source, int64_t tag, size_t len)
{
    request_t *request = CONTAINER(callback, request_t, callback);
    ompi_request_t *super = &request->super;
    if (opal_using_threads() || request->owners != 2 || request->is_collective ||
        ((uintptr_t)request->buffer.convert | (uintptr_t)super->req_complete_cb | (uintptr_t)super->req_complete))
        return false;
    copy_status(&(estafet_status){.source = source, .tag = tag, .len = len}, &super->req_status);
    super->req_complete = REQUEST_COMPLETED;
    request->owners = 1;
    return true;
}

static void construct(request_t *request)
{
    OMPI_REQUEST_INIT(&request->super, false);
    request->super.req_type = OMPI_REQUEST_PML;
    request->super.req_start = start_requests;
    request->super.req_free = free_request;
    request->super.req_cancel = cancel_request;
    request->callback.run = request_ended;
    request->callback.record = NULL;
    request->is_collective = false;
}

static OBJ_CLASS_INSTANCE(request_t, ompi_request_t, construct, NULL);

int requests_init(void)
{
    OBJ_CONSTRUCT(&requests, opal_free_list_t);
    requests_exist = true;
    return opal_free_list_init(&requests, sizeof(request_t), opal_cache_line_size, OBJ_CLASS(request_t), 0, 0, 0, -1,
                               REQUESTS_PER_ALLOCATION, NULL, 0, NULL, NULL, NULL);
}

void requests_fini(void)
{
    for (request_t *spare; (spare = spare_requests) != NULL; opal_free_list_return(&requests, &spare->super.super))
        spare_requests = spare->next_spare;
    if (requests_exist) OBJ_DESTRUCT(&requests);
    requests_exist = false;
}

int new_persistent(ompi_communicator_t *comm, const persistent_t *plan, ompi_request_t **out)
{
    persistent_t *persistent = malloc(sizeof *persistent);
    if (persistent == NULL) return OMPI_ERR_OUT_OF_RESOURCE;
    *persistent = *plan;
    request_t *request = &persistent->request;
    OBJ_CONSTRUCT(request, request_t);
    OMPI_REQUEST_INIT(&request->super, true);
    request->super.req_mpi_object.comm = comm;
    request->owners = 1;
    OBJ_RETAIN(comm);
    OBJ_RETAIN(plan->data.type);
    *out = &request->super;
    return OMPI_SUCCESS;
}

/* MPI_Startall drops what this returns, so a failure is left in the request for its wait. */
int start_requests(size_t count, ompi_request_t **list)
{
    for (size_t i = 0; i < count; i++) {
        if (list[i] == NULL || list[i]->req_type != OMPI_REQUEST_PML) continue;
        persistent_t *persistent = (persistent_t *)list[i];
        list[i]->req_complete = REQUEST_PENDING;
        list[i]->req_state = OMPI_REQUEST_ACTIVE;
        list[i]->req_status.MPI_ERROR = MPI_SUCCESS;
        int error = persistent->launch(&persistent->request, persistent->data, persistent->route, persistent->mode);
        if (error != OMPI_SUCCESS) finish_request(&persistent->request, ompi_errcode_get_mpi_code(error));
    }
    return OMPI_SUCCESS;
}
