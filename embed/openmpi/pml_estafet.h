/* Estafet as a PML of Open MPI 4.1 and 5.0. This shim translates; all protocol is in the engine.
 *
 *   component.c  loading, start-up and shutdown
 *   params.c     our parameters among the host's, and those of the host's that we follow
 *   host.c       whether this Open MPI is one that we can live in
 *   modex.c      the host as Estafet's launcher
 *   peers.c      processes and communicators
 *   buffer.c     datatypes
 *   request.c    requests, persistent ones too
 *   send.c, receive.c
 *   wait.c       the four waits, on the engine's wait-sync
 *   error.c      failures as MPI error codes
 *
 * mpirun/ holds a second, tiny plug-in, which the launcher of 4.1 loads.
 */
#ifndef PML_ESTAFET_H
#define PML_ESTAFET_H

#include "ompi_config.h"

#include "ompi/communicator/communicator.h"
#include "ompi/datatype/ompi_datatype.h"
#include "ompi/mca/pml/pml.h"
#include "ompi/message/message.h"
#include "ompi/proc/proc.h"
#include "ompi/request/request.h"

#include "estafet.h"

#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define COLD __attribute__((cold, noinline))
#define CONTAINER(pointer, type, member) ((type *)(void *)((char *)(pointer) - offsetof(type, member)))

#pragma GCC visibility push(hidden)

/* component.c */

/* Of those that the host numbers alike in all their ranks. */
#define MOST_CONTEXTS (1u << 30)

extern estafet_endpoint *endpoint;
extern mca_pml_base_component_t *const component;
/* Open MPI has begun to free what callbacks would touch. */
extern bool finalizing;

/* params.c */

#define MOST_SETTINGS 256

int register_params(void);
size_t collect_settings(estafet_setting settings[MOST_SETTINGS]);

/* host.c */

bool host_is_the_one_built_for(void);
bool host_asks_nothing_we_lack(void);

/* error.c */

void errors_init(void);
void errors_fini(void);
COLD void complain(const char *format, ...) __attribute__((format(printf, 1, 2)));
COLD int error_code_of(const estafet_status *status);

ALWAYS_INLINE void copy_status(const estafet_status *status, ompi_status_public_t *into)
{
    into->MPI_SOURCE = (int)status->source;
    into->MPI_TAG = (int)status->tag;
    into->_ucount = status->len;
    into->_cancelled = status->code == ESTAFET_CANCELLED;
}

/* Fills in all of `into` but its error, unless it is ignored, and returns the error. */
ALWAYS_INLINE int report(const estafet_status *status, ompi_status_public_t *into)
{
    if (into != MPI_STATUS_IGNORE) copy_status(status, into);
    return OPAL_LIKELY(status->code == ESTAFET_OK) ? MPI_SUCCESS : error_code_of(status);
}

/* Likewise for a blocking call, which fills in `status`, zeroed beforehand, only if the operation has begun. */
ALWAYS_INLINE int report_call(estafet_code code, estafet_status *status, ompi_status_public_t *into)
{
    status->code = code;
    return report(status, into);
}

/* For a call that starts an operation. */
ALWAYS_INLINE int started(estafet_code code)
{
    return OPAL_LIKELY(code == ESTAFET_OK) ? OMPI_SUCCESS : error_code_of(&(estafet_status){.code = code});
}

/* modex.c */

typedef struct {
    char text[16];
} job_name_t;

job_name_t name_job(opal_jobid_t job);
/* It borrows `own`. */
estafet_launcher host_as_launcher(job_name_t *own);

/* peers.c */

void peers_init(void);
void peers_fini(void);
int add_procs(ompi_proc_t **procs, size_t count);
int del_procs(ompi_proc_t **procs, size_t count);
int add_comm(ompi_communicator_t *comm);
int del_comm(ompi_communicator_t *comm);
COLD int resolve_rank(ompi_communicator_t *comm, int rank);

/* Whom an operation is with, and its envelope. */
typedef struct {
    uint32_t peer;
    estafet_envelope envelope;
} route_t;

/* What we keep of a communicator. */
struct mca_pml_comm_t {
    uint32_t context;
    /* Each remote rank's peer plus one, or zero until it is first used. */
    uint32_t peers[];
};

ALWAYS_INLINE bool knows_peer(ompi_communicator_t *comm, int rank, uint32_t *peer)
{
    /* Acquire, with the release in resolve_rank. */
    *peer = __atomic_load_n(comm->c_pml_comm->peers + rank, __ATOMIC_ACQUIRE) - 1;
    return OPAL_LIKELY(*peer != UINT32_MAX);
}

ALWAYS_INLINE int find_peer(ompi_communicator_t *comm, int rank, uint32_t *peer)
{
    int error = OMPI_SUCCESS;
    while (error == OMPI_SUCCESS && !knows_peer(comm, rank, peer)) error = resolve_rank(comm, rank);
    return error;
}

ALWAYS_INLINE estafet_envelope envelope_of(ompi_communicator_t *comm, int source, int tag)
{
    return (estafet_envelope){comm->c_pml_comm->context, (uint32_t)source, tag};
}

ALWAYS_INLINE int route_to(ompi_communicator_t *comm, int rank, int tag, route_t *route)
{
    route->envelope = envelope_of(comm, comm->c_my_rank, tag);
    return find_peer(comm, rank, &route->peer);
}

ALWAYS_INLINE int route_from(ompi_communicator_t *comm, int rank, int tag, route_t *route)
{
    _Static_assert((uint32_t)MPI_ANY_SOURCE == ESTAFET_ANY_SOURCE, "the wildcard needs no translation");
    route->envelope = envelope_of(comm, rank, tag);
    if (tag == MPI_ANY_TAG) route->envelope.tag = ESTAFET_ANY_TAG;
    route->peer = ESTAFET_ANY_SOURCE;
    return rank == MPI_ANY_SOURCE ? OMPI_SUCCESS : find_peer(comm, rank, &route->peer);
}

/* buffer.c */

/* A buffer as MPI gives it. */
typedef struct {
    const void *base;
    size_t count;
    ompi_datatype_t *type;
} data_t;

typedef enum { SENDING, RECEIVING } direction_t;

int open_converter(const void *base, size_t count, ompi_datatype_t *type, direction_t direction,
                   estafet_buffer *buffer);
void close_converter(void *converter);

ALWAYS_INLINE bool is_gapless(const ompi_datatype_t *type)
{
    const int gapless = OPAL_DATATYPE_FLAG_CONTIGUOUS | OPAL_DATATYPE_FLAG_NO_GAPS;
    return OPAL_LIKELY((type->super.flags & gapless) == gapless);
}

/* For data that lies in one piece. */
ALWAYS_INLINE estafet_buffer flat_buffer(data_t data)
{
    const opal_datatype_t *type = &data.type->super;
    return (estafet_buffer){(void *)((uintptr_t)data.base + type->true_lb), data.count * type->size, NULL};
}

/* Describes `data` in `buffer`, if it lies in one piece. */
ALWAYS_INLINE bool lies_flat(data_t data, estafet_buffer *buffer)
{
    *buffer = flat_buffer(data);
    return is_gapless(data.type) || buffer->len == 0 ||
           (data.count == 1 && (data.type->super.flags & OPAL_DATATYPE_FLAG_CONTIGUOUS));
}

ALWAYS_INLINE int open_buffer(data_t data, direction_t direction, estafet_buffer *buffer)
{
    return lies_flat(data, buffer) ? OMPI_SUCCESS : open_converter(data.base, data.count, data.type, direction, buffer);
}

ALWAYS_INLINE void close_buffer(const estafet_buffer *buffer)
{
    if (OPAL_UNLIKELY(buffer->convert != NULL)) close_converter(buffer->data);
}

/* request.c */

typedef struct request_t {
    ompi_request_t super;
    estafet_callback callback;
    /* The caller until it frees the request, and the engine until it calls back. */
    int32_t owners;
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
    if (spare_requests != NULL) return reuse_request(comm);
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
        handle->req_f_to_c_index != MPI_UNDEFINED || comm->obj_reference_count == 1)
        return false;
    comm->obj_reference_count--;
    request->next_spare = spare_requests;
    spare_requests = request;
    return true;
}

/* Makes the engine an owner of the request, and of its buffer. Pass what it answers to handed_over. */
ALWAYS_INLINE estafet_callback *hand_over(request_t *request)
{
    /* A persistent request may be restarted while its last callback is still on the way out. */
    if (OPAL_UNLIKELY(request->super.req_persistent)) OPAL_THREAD_ADD_FETCH32(&request->owners, 1);
    else request->owners = 2;
    return &request->callback;
}

/* A request that the engine has refused ends here, with that error. */
ALWAYS_INLINE void handed_over(request_t *request, estafet_code code)
{
    if (OPAL_UNLIKELY(code != ESTAFET_OK)) request->callback.run(&request->callback, &(estafet_status){.code = code});
}

/* Gives the caller the request, unless its launch has failed. */
ALWAYS_INLINE int launched(request_t *request, int error, ompi_request_t **out)
{
    ompi_request_t *handle = &request->super;
    if (OPAL_LIKELY(error == OMPI_SUCCESS)) *out = handle;
    else ompi_request_free(&handle);
    return error;
}

/* send.c */

int pml_send(const void *base, size_t count, ompi_datatype_t *type, int rank, int tag, mca_pml_base_send_mode_t mode,
             ompi_communicator_t *comm);
int pml_isend(const void *base, size_t count, ompi_datatype_t *type, int rank, int tag, mca_pml_base_send_mode_t mode,
              ompi_communicator_t *comm, ompi_request_t **out);
int pml_isend_init(const void *base, size_t count, ompi_datatype_t *type, int rank, int tag,
                   mca_pml_base_send_mode_t mode, ompi_communicator_t *comm, ompi_request_t **out);

/* receive.c */

int pml_recv(void *base, size_t count, ompi_datatype_t *type, int rank, int tag, ompi_communicator_t *comm,
             ompi_status_public_t *status);
int pml_irecv(void *base, size_t count, ompi_datatype_t *type, int rank, int tag, ompi_communicator_t *comm,
              ompi_request_t **out);
int pml_irecv_init(void *base, size_t count, ompi_datatype_t *type, int rank, int tag, ompi_communicator_t *comm,
                   ompi_request_t **out);
int pml_probe(int rank, int tag, ompi_communicator_t *comm, ompi_status_public_t *status);
int pml_iprobe(int rank, int tag, ompi_communicator_t *comm, int *found, ompi_status_public_t *status);
int pml_mprobe(int rank, int tag, ompi_communicator_t *comm, ompi_message_t **message, ompi_status_public_t *status);
int pml_improbe(int rank, int tag, ompi_communicator_t *comm, int *found, ompi_message_t **message,
                ompi_status_public_t *status);
int pml_mrecv(void *base, size_t count, ompi_datatype_t *type, ompi_message_t **message, ompi_status_public_t *status);
int pml_imrecv(void *base, size_t count, ompi_datatype_t *type, ompi_message_t **message, ompi_request_t **out);

/* wait.c */

void hook_waits(void);
void unhook_waits(void);
bool drive_host(void *unused);
extern unsigned blocking_calls;

/* A call that finds its message ready does not wait, and so would never drive the host. Relaxed: a
 * count that threads lose does no harm. */
ALWAYS_INLINE void give_host_its_turn(void)
{
    const unsigned calls = __atomic_load_n(&blocking_calls, __ATOMIC_RELAXED) + 1;
    __atomic_store_n(&blocking_calls, calls, __ATOMIC_RELAXED);
    if (OPAL_UNLIKELY(calls % 128 == 0)) drive_host(NULL);
}

#pragma GCC visibility pop

#endif
