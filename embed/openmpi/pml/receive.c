/* Receives and probes. */
#include "request.h"

/* Whether a receive names a peer that we know, and a tag, and has a plain buffer. */
ALWAYS_INLINE bool is_plain(ompi_datatype_t *type, int rank, int tag, ompi_communicator_t *comm, uint32_t *peer)
{
    return rank != MPI_ANY_SOURCE && tag != MPI_ANY_TAG && is_gapless(type) && cached_peer(comm, rank, peer);
}

static place_t place_of(data_t data)
{
    return is_on_gpu(data) ? TO_GPU : IN_HOST;
}

static __attribute__((noinline)) int recv_any(data_t data, place_t place, int rank, int tag, ompi_communicator_t *comm,
                                              ompi_status_public_t *into)
{
    route_t route;
    buffer_t target;
    int error = route_from(comm, rank, tag, &route);
    if (error != OMPI_SUCCESS || (error = describe(data, place, &target))) return error;
    /* Another thread may free it meanwhile, and its context must not be used again under us. */
    if (opal_uses_threads) retain(comm);
    estafet_status status = {0};
    const estafet_code code = estafet_recv(endpoint, route.peer, route.envelope, &target.buffer, &status);
    if (UNLIKELY(target.staging != NULL)) end_staging(target.staging);
    if (opal_uses_threads) release(comm);
    return report_call(code, &status, into);
}

static int recv_in_host(void *base, size_t count, ompi_datatype_t *type, int rank, int tag, ompi_communicator_t *comm,
                        ompi_status_public_t *into)
{
    uint32_t peer;
    drive_host_if_due();
    estafet_buffer buffer = contiguous_buffer((data_t){base, count, type});
    intptr_t len = is_plain(type, rank, tag, comm, &peer)
                       ? estafet_recv_now(endpoint, peer, envelope_of(comm, rank, tag), buffer.data, buffer.len)
                       : -1;
    if (len < 0) return recv_any((data_t){base, count, type}, IN_HOST, rank, tag, comm, into);
    return report(&(estafet_status){.source = (uint32_t)rank, .tag = tag, .len = (size_t)len}, into);
}

static int recv_anywhere(void *base, size_t count, ompi_datatype_t *type, int rank, int tag, ompi_communicator_t *comm,
                         ompi_status_public_t *into)
{
    const data_t data = {base, count, type};
    if (!is_on_gpu(data)) return recv_in_host(base, count, type, rank, tag, comm, into);
    drive_host_if_due();
    return recv_any(data, TO_GPU, rank, tag, comm, into);
}

static int post(request_t *request, data_t data, place_t place, route_t route, send_mode_t unused)
{
    (void)unused;
    buffer_t target;
    int error = describe(data, place, &target);
    if (error == OMPI_SUCCESS)
        check_started(request, estafet_irecv(endpoint, route.peer, route.envelope, &target.buffer,
                                             begin_operation(request, route.envelope.tag, target.staging)));
    return error;
}

static __attribute__((noinline)) int irecv_any(void *base, size_t count, ompi_datatype_t *type, int rank, int tag,
                                               ompi_communicator_t *comm, ompi_request_t **out)
{
    const data_t data = {base, count, type};
    route_t route;
    int error = route_from(comm, rank, tag, &route);
    if (error != OMPI_SUCCESS) return error;
    note_start(tag);
    request_t *request = new_request(comm);
    if (request == NULL) return OMPI_ERR_OUT_OF_RESOURCE;
    return return_request(request, post(request, data, place_of(data), route, MCA_PML_BASE_SEND_STANDARD), out);
}

/* This is irecv_any, less all that is rare. */
ALWAYS_INLINE int irecv(spares_t *spares, void *base, size_t count, ompi_datatype_t *type, int rank, int tag,
                        ompi_communicator_t *comm, ompi_request_t **out)
{
    uint32_t peer;
    if (spares->first == NULL || concerns_host(tag) || !is_plain(type, rank, tag, comm, &peer))
        return irecv_any(base, count, type, rank, tag, comm, out);
    const estafet_buffer buffer = contiguous_buffer((data_t){base, count, type});
    request_t *request = reuse_request(spares, comm);
    request->owners = 2;
    *out = &request->super;
    check_started(request, estafet_irecv(endpoint, peer, envelope_of(comm, rank, tag), &buffer, &request->callback));
    return OMPI_SUCCESS;
}

static __attribute__((noinline)) int irecv_among_threads(void *base, size_t count, ompi_datatype_t *type, int rank,
                                                         int tag, ompi_communicator_t *comm, ompi_request_t **out)
{
    return irecv(&thread_spares, base, count, type, rank, tag, comm, out);
}

static int irecv_in_host(void *base, size_t count, ompi_datatype_t *type, int rank, int tag, ompi_communicator_t *comm,
                         ompi_request_t **out)
{
    if (opal_uses_threads) return irecv_among_threads(base, count, type, rank, tag, comm, out);
    return irecv(&process_spares, base, count, type, rank, tag, comm, out);
}

static int irecv_init(void *base, size_t count, ompi_datatype_t *type, int rank, int tag, ompi_communicator_t *comm,
                      ompi_request_t **out)
{
    plan_t plan = {.launch = post, .data = {base, count, type}};
    plan.place = place_of(plan.data);
    int error = route_from(comm, rank, tag, &plan.route);
    return error == OMPI_SUCCESS ? new_persistent(comm, &plan, out) : error;
}

/* A probe that does not wait leaves the host's progress out, as a test does, unless that would yield. */
static estafet_code probe_engine(route_t route, bool wait, uint64_t *claim, estafet_status *status)
{
    const uint32_t flags = wait ? ESTAFET_PROBE_WAIT : opal_progress_yield_when_idle ? 0 : ESTAFET_PROBE_PEEK;
    const estafet_code code = estafet_probe(endpoint, route.peer, route.envelope, flags, claim, status);
    if (code != ESTAFET_NO_MESSAGE || flags != ESTAFET_PROBE_PEEK || !estafet_poll(endpoint)) return code;
    return estafet_probe(endpoint, route.peer, route.envelope, flags, claim, status);
}

/* With a `message`, it is a matched probe. */
static int probe_message(int rank, int tag, ompi_communicator_t *comm, bool wait, int *found, ompi_message_t **message,
                         ompi_status_public_t *into)
{
    route_t route;
    estafet_status status = {0};
    uint64_t claim;
    int error = route_from(comm, rank, tag, &route);
    *found = 0;
    if (message) *message = MPI_MESSAGE_NULL;
    if (error != OMPI_SUCCESS) return error;
    /* For as long as we wait, and then for the message. */
    retain(comm);
    drive_host_if_due();
    const estafet_code code = probe_engine(route, wait, message ? &claim : NULL, &status);
    if (code != ESTAFET_NO_MESSAGE) *found = (error = report_call(code, &status, into)) == MPI_SUCCESS;
    if (!*found || message == NULL) {
        release(comm);
        return error;
    }
    if ((*message = new_object(&ompi_message_t_class, 0)) == NULL) return OMPI_ERR_OUT_OF_RESOURCE;
    (*message)->comm = comm;
    (*message)->req_ptr = (void *)(uintptr_t)claim;
    (*message)->peer = (int)status.source;
    (*message)->count = status.len;
    return OMPI_SUCCESS;
}

static int probe(int rank, int tag, ompi_communicator_t *comm, ompi_status_public_t *status)
{
    return probe_message(rank, tag, comm, true, &(int){0}, NULL, status);
}

static int iprobe(int rank, int tag, ompi_communicator_t *comm, int *found, ompi_status_public_t *status)
{
    return probe_message(rank, tag, comm, false, found, NULL, status);
}

static int mprobe(int rank, int tag, ompi_communicator_t *comm, ompi_message_t **message, ompi_status_public_t *status)
{
    return probe_message(rank, tag, comm, true, &(int){0}, message, status);
}

static int improbe(int rank, int tag, ompi_communicator_t *comm, int *found, ompi_message_t **message,
                   ompi_status_public_t *status)
{
    return probe_message(rank, tag, comm, false, found, message, status);
}

static int imrecv(void *base, size_t count, ompi_datatype_t *type, ompi_message_t **message, ompi_request_t **out)
{
    ompi_communicator_t *comm = (*message)->comm;
    request_t *request = new_request(comm);
    if (request == NULL) return OMPI_ERR_OUT_OF_RESOURCE;
    buffer_t target;
    const data_t data = {base, count, type};
    int error = describe(data, place_of(data), &target);
    if (error == OMPI_SUCCESS) {
        check_started(request, estafet_imrecv(endpoint, (uintptr_t)(*message)->req_ptr, &target.buffer,
                                              begin_operation(request, 0, target.staging)));
        delete_object(*message);
        *message = MPI_MESSAGE_NULL;
        release(comm);
    }
    return return_request(request, error, out);
}

static int mrecv(void *base, size_t count, ompi_datatype_t *type, ompi_message_t **message,
                 ompi_status_public_t *status)
{
    ompi_request_t *request = MPI_REQUEST_NULL;
    int error = imrecv(base, count, type, message, &request);
    if (error == OMPI_SUCCESS) error = ompi_request_functions.req_wait(&request, status);
    /* A wait leaves a failed request to its caller. */
    if (request != MPI_REQUEST_NULL) free_request(&request);
    return error;
}

void provide_receives(mca_pml_base_module_t *module)
{
    module->pml_recv = accepts_gpu_buffers ? recv_anywhere : recv_in_host;
    module->pml_irecv = accepts_gpu_buffers ? irecv_any : irecv_in_host;
    module->pml_irecv_init = irecv_init;
    module->pml_probe = probe;
    module->pml_iprobe = iprobe;
    module->pml_mprobe = mprobe;
    module->pml_improbe = improbe;
    module->pml_mrecv = mrecv;
    module->pml_imrecv = imrecv;
}
