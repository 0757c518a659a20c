/* Requests. One may be freed while it is active, and restarted from its own completion callback. */
#include "request.h"

#define FREED_PER_POLL 16
/* A thread that frees what others have started must not keep them all. */
#define SPARES_PER_THREAD 4096

spares_t process_spares = {.room = SIZE_MAX};
__thread spares_t thread_spares;
bool a_request_has_failed;
/* Its destructor frees the spare requests of a thread that ends. */
static pthread_key_t spares_key;
static unsigned freed_while_active;

static request_t *construct(size_t size);

/* They hold nothing, and the host may be gone by now, so no destructor is run. */
static void free_spares(void *list)
{
    spares_t *spares = list;
    for (request_t *spare; (spare = spares->first) != NULL; spares->room++) {
        spares->first = spare->next_spare;
        free(spare);
    }
}

__attribute__((noinline)) request_t *allocate_request(void)
{
    if (opal_uses_threads && pthread_getspecific(spares_key) == NULL &&
        pthread_setspecific(spares_key, &thread_spares) == 0)
        thread_spares.room = SPARES_PER_THREAD;
    return construct(sizeof(request_t));
}

void release_comm(ompi_communicator_t *comm)
{
    release(comm);
}

static __attribute__((noinline)) void destroy(request_t *request)
{
    request->is_abandoned = false;
    request->owners = 1;
    if (recycle(own_spares(), &request->super)) return;
    ompi_communicator_t *comm = request->super.req_comm;
    request->super.req_state = OMPI_REQUEST_INVALID;
    if (request->super.req_f_to_c_index != MPI_UNDEFINED)
        opal_pointer_array_set_item(&ompi_request_f_to_c_table, request->super.req_f_to_c_index, NULL);
    request->super.req_f_to_c_index = MPI_UNDEFINED;
    if (request->super.req_persistent) release(((persistent_t *)request)->plan.data.type);
    delete_object(request);
    release(comm);
}

ALWAYS_INLINE void release_request(request_t *request)
{
    /* Acquire and release, with the other owner's. A sole owner has nobody to race with. */
    if (!opal_uses_threads ? --request->owners == 0
                           : __atomic_load_n(&request->owners, __ATOMIC_ACQUIRE) == 1 ||
                                 __atomic_sub_fetch(&request->owners, 1, __ATOMIC_ACQ_REL) == 0)
        destroy(request);
}

int free_request(ompi_request_t **handle)
{
    ompi_request_t *request = *handle;
    *handle = MPI_REQUEST_NULL;
    const bool is_active = !is_complete(request);
    if (!is_active && recycle(own_spares(), request)) return OMPI_SUCCESS;
    if (is_active && opal_uses_threads && endpoint != NULL) {
        /* Another thread may be in record_success, under the engine's lock. Once we have been through that lock, it
         * has returned, and any later call sees the flag. */
        __atomic_store_n(&((request_t *)request)->is_abandoned, true, __ATOMIC_RELAXED);
        estafet_poll(endpoint);
    }
    release_request((request_t *)request);
    /* Only a poll runs the callbacks that release such requests, and this program may never wait. */
    if (is_active && __atomic_add_fetch(&freed_while_active, 1, __ATOMIC_RELAXED) % FREED_PER_POLL == 0)
        estafet_poll(endpoint);
    return OMPI_SUCCESS;
}

static int cancel_request(ompi_request_t *request, int complete)
{
    (void)complete;
    if (is_complete(request) || endpoint == NULL) return OMPI_SUCCESS;
    estafet_cancel(endpoint, ((request_t *)request)->callback.request);
    /* The host's own components count on a cancelled receive being complete at once. */
    estafet_poll(endpoint);
    return OMPI_SUCCESS;
}

ALWAYS_INLINE void complete(request_t *request, int error)
{
    request->super.req_status.MPI_ERROR = error;
    if (UNLIKELY(error != MPI_SUCCESS)) __atomic_store_n(&a_request_has_failed, true, __ATOMIC_RELAXED);
    complete_request(&request->super);
}

/* Ends a request that the engine was never given. */
void finish_request(request_t *request, int error)
{
    request->super.req_status = ompi_status_empty;
    complete(request, error);
}

static bool record_success(estafet_callback *callback, uint32_t source, int64_t tag, size_t len);

static void request_ended(estafet_callback *callback, const estafet_status *status)
{
    request_t *request = CONTAINER(callback, request_t, callback);
    if (finalizing) return;
    if (UNLIKELY(request->staging != NULL)) {
        end_staging(request->staging);
        request->staging = NULL;
        callback->record = record_success;
    }
    if (request->is_collective) {
        request->is_collective = false;
        __atomic_sub_fetch(&collective_requests, 1, __ATOMIC_RELAXED);
        note_collective_message();
    }
    complete(request, report(status, &request->super.req_status));
    release_request(request);
}

/* What request_ended comes to when the caller still has the request, and nobody is to be told. */
static bool record_success(estafet_callback *callback, uint32_t source, int64_t tag, size_t len)
{
    request_t *request = CONTAINER(callback, request_t, callback);
    ompi_request_t *super = &request->super;
    /* Relaxed: the engine's lock orders the flag, and with it the count. */
    if (__atomic_load_n(&request->owners, __ATOMIC_RELAXED) != 2 || request->is_collective ||
        ((uintptr_t)super->req_complete_cb | (uintptr_t)super->req_complete))
        return false;
    copy_status(&(estafet_status){.source = source, .tag = tag, .len = len}, &super->req_status);
    if (LIKELY(!opal_uses_threads)) {
        super->req_complete = REQUEST_COMPLETED;
        request->owners = 1;
        return true;
    }
    /* A persistent request's count may still include the callback of its last start, on another thread. */
    if (super->req_persistent || __atomic_load_n(&request->is_abandoned, __ATOMIC_RELAXED)) return false;
    __atomic_store_n(&request->owners, 1, __ATOMIC_RELAXED);
    /* Release, with the barrier after a wait. It fails if a thread has just begun to wait in the host's own way. */
    void *pending = REQUEST_PENDING;
    if (__atomic_compare_exchange_n(&super->req_complete, &pending, REQUEST_COMPLETED, false, __ATOMIC_RELEASE,
                                    __ATOMIC_RELAXED))
        return true;
    __atomic_store_n(&request->owners, 2, __ATOMIC_RELAXED);
    return false;
}

static request_t *construct(size_t size)
{
    request_t *request = new_object(&ompi_request_t_class, size);
    if (request == NULL) return NULL;
    request->super.req_type = OMPI_REQUEST_PML;
    request->super.req_state = OMPI_REQUEST_INACTIVE;
    request->super.req_start = start_requests;
    request->super.req_free = free_request;
    request->super.req_cancel = cancel_request;
    request->callback.run = request_ended;
    request->callback.record = record_success;
    return request;
}

int requests_init(void)
{
    static bool has_key;
    has_key = has_key || pthread_key_create(&spares_key, free_spares) == 0;
    return has_key ? OMPI_SUCCESS : OMPI_ERR_OUT_OF_RESOURCE;
}

void requests_fini(void)
{
    free_spares(&process_spares);
    free_spares(&thread_spares);
}

int new_persistent(ompi_communicator_t *comm, const plan_t *plan, ompi_request_t **out)
{
    request_t *request = construct(sizeof(persistent_t));
    if (request == NULL) return OMPI_ERR_OUT_OF_RESOURCE;
    ((persistent_t *)request)->plan = *plan;
    request->super.req_persistent = true;
    request->super.req_complete = REQUEST_COMPLETED;
    request->super.req_comm = comm;
    request->owners = 1;
    retain(comm);
    retain(plan->data.type);
    *out = &request->super;
    return OMPI_SUCCESS;
}

/* MPI_Startall drops what this returns, so a failure is left in the request for its wait. */
int start_requests(size_t count, ompi_request_t **list)
{
    for (size_t i = 0; i < count; i++) {
        if (list[i] == NULL || list[i]->req_type != OMPI_REQUEST_PML) continue;
        request_t *request = (request_t *)list[i];
        const plan_t *plan = &((persistent_t *)request)->plan;
        const int tag = plan->route.envelope.tag == ESTAFET_ANY_TAG ? MPI_ANY_TAG : (int)plan->route.envelope.tag;
        if (concerns_host(tag)) note_start(tag);
        list[i]->req_complete = REQUEST_PENDING;
        list[i]->req_state = OMPI_REQUEST_ACTIVE;
        list[i]->req_status.MPI_ERROR = MPI_SUCCESS;
        const int error = plan->launch(request, plan->data, plan->place, plan->route, plan->mode);
        if (error != OMPI_SUCCESS) finish_request(request, error > 0 ? error : MPI_ERR_INTERN);
    }
    return OMPI_SUCCESS;
}
