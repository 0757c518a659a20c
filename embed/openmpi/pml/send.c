/* Sends, in every mode. A ready send is a standard one. */
#include "request.h"

/* Completes a short send with no request at all, if it can. */
ALWAYS_INLINE bool inject(data_t data, place_t place, route_t route, send_mode_t mode)
{
    estafet_buffer buffer;
    return mode != MCA_PML_BASE_SEND_SYNCHRONOUS && place == IN_HOST && is_contiguous(data, &buffer) &&
           estafet_inject(endpoint, route.peer, route.envelope, buffer.data, buffer.len);
}

/* Up to this length, a message leaves the attached buffer whether or not its receive has been posted. */
#define LONGEST_SHORT_SEND (64 << 10)
/* How long a buffered send waits for such messages to make room. It covers the making of a connection. */
#define ROOM_TIMEOUT_MS 10000

/* A message in the attached buffer, which has outlived its caller's request. */
typedef struct {
    estafet_callback callback;
    void *copy;
    bool is_short;
} buffered_t;

/* Counts of short buffered sends. Relaxed: they only decide whether to try an allocation again. */
static uint32_t short_sends_started, short_sends_ended;

static void buffered_send_ended(estafet_callback *callback, const estafet_status *status)
{
    buffered_t *buffered = CONTAINER(callback, buffered_t, callback);
    if (!finalizing) {
        /* There is nobody left to return a failure to, so it is only printed. */
        report(status, MPI_STATUS_IGNORE);
        if (buffered->copy) mca_pml_base_bsend_request_free(buffered->copy);
    }
    __atomic_add_fetch(&short_sends_ended, buffered->is_short, __ATOMIC_RELAXED);
    free(buffered);
}

static bool short_send_has_ended(void *ended_before)
{
    return __atomic_load_n(&short_sends_ended, __ATOMIC_RELAXED) != *(uint32_t *)ended_before;
}

/* Many programs attach room for one message and send several, counting on short ones to leave at once. */
static void *allocate_buffered(size_t len)
{
    /* A failed attempt makes progress, which may free room for the next. */
    void *copy = mca_pml_base_bsend_request_alloc_buf(len);
    while (copy == NULL) {
        uint32_t ended = __atomic_load_n(&short_sends_ended, __ATOMIC_RELAXED);
        copy = mca_pml_base_bsend_request_alloc_buf(len);
        if (copy != NULL || ended == __atomic_load_n(&short_sends_started, __ATOMIC_RELAXED) ||
            estafet_wait(endpoint, short_send_has_ended, &ended, ROOM_TIMEOUT_MS, 0) != ESTAFET_OK)
            break;
    }
    return copy;
}

static int send_buffered(data_t data, route_t route)
{
    const size_t len = data.count * data.type->size;
    buffered_t *buffered = malloc(sizeof *buffered);
    void *copy = buffered && len > 0 ? allocate_buffered(len) : NULL;
    if (buffered == NULL || (len > 0 && (copy == NULL || pack(data, copy) != OMPI_SUCCESS))) {
        if (copy) mca_pml_base_bsend_request_free(copy);
        free(buffered);
        return MPI_ERR_BUFFER;
    }
    *buffered = (buffered_t){{.run = buffered_send_ended}, copy, len <= LONGEST_SHORT_SEND};
    __atomic_add_fetch(&short_sends_started, buffered->is_short, __ATOMIC_RELAXED);
    const estafet_buffer packed = {.data = copy, .len = len};
    const int error = started(estafet_isend(endpoint, route.peer, route.envelope, &packed, 0, &buffered->callback));
    /* To the program this send is complete, so it must not stay staged in this process. */
    estafet_flush(endpoint);
    return error;
}

ALWAYS_INLINE uint32_t flags_of(send_mode_t mode)
{
    return mode == MCA_PML_BASE_SEND_SYNCHRONOUS ? ESTAFET_SEND_SYNCHRONOUS : 0;
}

static place_t place_of(data_t data)
{
    return is_on_gpu(data) ? FROM_GPU : IN_HOST;
}

static int send_and_wait(data_t data, place_t place, route_t route, send_mode_t mode)
{
    if (mode == MCA_PML_BASE_SEND_BUFFERED) return send_buffered(data, route);
    buffer_t source;
    const int error = describe(data, place, &source);
    if (error != OMPI_SUCCESS) return error;
    estafet_status status = {0};
    const estafet_code code =
        estafet_send(endpoint, route.peer, route.envelope, &source.buffer, flags_of(mode), &status);
    if (UNLIKELY(source.staging != NULL)) end_staging(source.staging);
    return report_call(code, &status, MPI_STATUS_IGNORE);
}

static __attribute__((noinline)) int send_any(const void *base, size_t count, ompi_datatype_t *type, int rank, int tag,
                                              send_mode_t mode, ompi_communicator_t *comm)
{
    const data_t data = {base, count, type};
    const place_t place = place_of(data);
    route_t route;
    int error = route_to(comm, rank, tag, &route);
    if (error == OMPI_SUCCESS && !inject(data, place, route, mode)) error = send_and_wait(data, place, route, mode);
    note_start(tag);
    return error;
}

/* The commonest case of `inject`, in a form that leaves its caller little to keep in registers. */
ALWAYS_INLINE bool inject_plain(data_t data, int rank, int tag, send_mode_t mode, ompi_communicator_t *comm)
{
    uint32_t peer;
    const estafet_buffer buffer = contiguous_buffer(data);
    return mode != MCA_PML_BASE_SEND_SYNCHRONOUS && !concerns_host(tag) && is_gapless(data.type) &&
           cached_peer(comm, rank, &peer) &&
           estafet_inject(endpoint, peer, envelope_of(comm, comm->c_my_rank, tag), buffer.data, buffer.len);
}

static int send_from_host(const void *base, size_t count, ompi_datatype_t *type, int rank, int tag, send_mode_t mode,
                          ompi_communicator_t *comm)
{
    if (inject_plain((data_t){base, count, type}, rank, tag, mode, comm)) return OMPI_SUCCESS;
    return send_any(base, count, type, rank, tag, mode, comm);
}

static int launch(request_t *request, data_t data, place_t place, route_t route, send_mode_t mode)
{
    const bool buffered = mode == MCA_PML_BASE_SEND_BUFFERED;
    buffer_t source;
    int error = buffered ? send_buffered(data, route) : describe(data, place, &source);
    if (error != OMPI_SUCCESS) return error;
    if (buffered) finish_request(request, MPI_SUCCESS);
    else
        check_started(request, estafet_isend(endpoint, route.peer, route.envelope, &source.buffer, flags_of(mode),
                                             begin_operation(request, route.envelope.tag, source.staging)));
    return OMPI_SUCCESS;
}

static __attribute__((noinline)) int isend_any(const void *base, size_t count, ompi_datatype_t *type, int rank, int tag,
                                               send_mode_t mode, ompi_communicator_t *comm, ompi_request_t **out)
{
    const data_t data = {base, count, type};
    const place_t place = place_of(data);
    route_t route;
    const int error = route_to(comm, rank, tag, &route);
    if (error != OMPI_SUCCESS) return error;
    note_start(tag);
    if (inject(data, place, route, mode)) {
        *out = &ompi_request_empty;
        return OMPI_SUCCESS;
    }
    request_t *request = new_request(comm);
    if (request == NULL) return OMPI_ERR_OUT_OF_RESOURCE;
    return return_request(request, launch(request, data, place, route, mode), out);
}

static int isend_from_host(const void *base, size_t count, ompi_datatype_t *type, int rank, int tag, send_mode_t mode,
                           ompi_communicator_t *comm, ompi_request_t **out)
{
    if (!inject_plain((data_t){base, count, type}, rank, tag, mode, comm))
        return isend_any(base, count, type, rank, tag, mode, comm, out);
    *out = &ompi_request_empty;
    return OMPI_SUCCESS;
}

static int start_persistent_send(request_t *request, data_t data, place_t place, route_t route, send_mode_t mode)
{
    if (!inject(data, place, route, mode)) return launch(request, data, place, route, mode);
    finish_request(request, MPI_SUCCESS);
    return OMPI_SUCCESS;
}

static int isend_init(const void *base, size_t count, ompi_datatype_t *type, int rank, int tag, send_mode_t mode,
                      ompi_communicator_t *comm, ompi_request_t **out)
{
    plan_t plan = {.launch = start_persistent_send, .data = {base, count, type}, .mode = mode};
    plan.place = place_of(plan.data);
    int error = route_to(comm, rank, tag, &plan.route);
    return error == OMPI_SUCCESS ? new_persistent(comm, &plan, out) : error;
}

void provide_sends(mca_pml_base_module_t *module)
{
    module->pml_send = accepts_gpu_buffers ? send_any : send_from_host;
    module->pml_isend = accepts_gpu_buffers ? isend_any : isend_from_host;
    module->pml_isend_init = isend_init;
}
