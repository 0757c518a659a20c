/* The requests of non-blocking collectives and one-sided calls. The caller and the engine each hold a reference. */
#include "request.h"

int free_pending_request(ompi_request_t **handle)
{
    ompi_request_t *request = *handle;
    *handle = MPI_REQUEST_NULL;
    request->req_state = OMPI_REQUEST_INVALID;
    if (request->req_f_to_c_index != MPI_UNDEFINED)
        opal_pointer_array_set_item(&ompi_request_f_to_c_table, request->req_f_to_c_index, NULL);
    request->req_f_to_c_index = MPI_UNDEFINED;
    release(request);
    return OMPI_SUCCESS;
}

static int refuse_to_cancel(ompi_request_t *request, int complete)
{
    (void)request, (void)complete;
    return MPI_ERR_REQUEST;
}

static void pending_ended(estafet_callback *callback, const estafet_status *status)
{
    pending_t *pending = (pending_t *)callback;
    ompi_request_t *request = pending->request;
    if (finalizing) return;
    const int error = pending->finish(pending, status->code);
    free(pending);
    request->req_status.MPI_ERROR = error;
    if (UNLIKELY(error != MPI_SUCCESS)) __atomic_store_n(&a_request_has_failed, true, __ATOMIC_RELAXED);
    complete_request(request);
    release(request);
}

void *new_pending(size_t size, unsigned type, void *object, ompi_request_t **out)
{
    pending_t *pending = allocate_zeroed(size);
    /* The host's bindings of collectives write to the fields of this subclass. */
    ompi_request_t *request = pending ? new_object(&ompi_coll_base_nbc_request_t_class, 0) : NULL;
    if (request == NULL) {
        free(pending);
        return NULL;
    }
    request->req_type = type;
    request->req_object = object;
    request->req_state = OMPI_REQUEST_ACTIVE;
    request->req_complete = REQUEST_PENDING;
    request->req_status = ompi_status_empty;
    request->req_free = free_pending_request;
    request->req_cancel = refuse_to_cancel;
    ((opal_object_t *)request)->obj_reference_count = 2;
    pending->callback.run = pending_ended;
    *out = pending->request = request;
    return pending;
}
