/* Estafet as a PML of Open MPI 4.1 and 5.0. This shim translates; all protocol is in the engine.
 *
 *   component.c  loading, start-up and shutdown
 *   params.c     our parameters among the host's, and those of the host's that we follow
 *   pvars.c      our counters in MPI_T
 *   modex.c      the host as Estafet's launcher
 *   peers.c      processes and communicators
 *   members.c    whose deaths fail a receive from MPI_ANY_SOURCE
 *   datatype.c   datatypes as layouts
 *   gpu.c        buffers in GPU memory
 *   request.c    requests, persistent ones too
 *   pending.c    the requests of collectives and one-sided calls
 *   send.c, receive.c
 *   wait.c       the four waits, on the engine's wait-sync
 *   progress.c   driving the host's own components
 *   error.c      failures as MPI error codes
 */
#ifndef ESTAFET_PML_H
#define ESTAFET_PML_H

#include "../abi/abi.h"

#include "estafet.h"

typedef unsigned send_mode_t;

#pragma GCC visibility push(hidden)

/* component.c */

/* The limit on communicators that have the same index in all their ranks. */
#define MOST_CONTEXTS (1u << 30)

extern estafet_endpoint *endpoint;
extern mca_base_component_t *const component;
/* Open MPI has begun to free what callbacks would touch. */
extern bool finalizing;

/* params.c */

#define MOST_SETTINGS 256

void register_params(void);
size_t collect_settings(estafet_setting settings[MOST_SETTINGS]);

/* pvars.c */

void register_counters(void);
void register_queues(const char *owner);

/* error.c */

bool errors_init(void);
void errors_fini(void);
COLD void print_error(const char *format, ...) __attribute__((format(printf, 1, 2)));
COLD int error_code_of(const estafet_status *status);
/* For a call on a team or a window that has just failed on this thread. */
COLD int error_code_of_call(estafet_code code);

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
    return LIKELY(status->code == ESTAFET_OK) ? MPI_SUCCESS : error_code_of(status);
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
    return LIKELY(code == ESTAFET_OK) ? OMPI_SUCCESS : error_code_of(&(estafet_status){.code = code});
}

/* modex.c */

typedef struct {
    char text[16];
} job_name_t;

job_name_t name_job(uint32_t job);
/* It borrows `own`. */
estafet_launcher host_as_launcher(job_name_t *own);

/* peers.c */

bool peers_init(void);
void peers_fini(void);
int add_procs(ompi_proc_t **procs, size_t count);
int del_procs(ompi_proc_t **procs, size_t count);
int add_comm(ompi_communicator_t *comm);
int del_comm(ompi_communicator_t *comm);
COLD int resolve_rank(ompi_communicator_t *comm, int rank);
COLD estafet_team *make_team(ompi_communicator_t *comm);

/* members.c */

COLD int declare_members(ompi_communicator_t *comm);

/* Whom an operation is with, and its envelope. */
typedef struct {
    uint32_t peer;
    estafet_envelope envelope;
} route_t;

/* What we keep of a communicator. */
struct mca_pml_comm_t {
    uint32_t context;
    /* The engine knows its members, which only a receive from MPI_ANY_SOURCE needs. */
    bool is_declared;
    /* Null until its first collective or window. */
    estafet_team *team;
    /* Its communicator, and its neighbours in the list of all. */
    ompi_communicator_t *comm;
    struct mca_pml_comm_t *older, *newer;
    /* Each remote rank's peer plus one, or zero until it is first used. */
    uint32_t peers[];
};

void list_communicator(ompi_communicator_t *comm);
void unlist_communicator(ompi_communicator_t *comm);
void name_context(void *unused, uint32_t context, char *name, size_t room);

/* For an intracommunicator. */
ALWAYS_INLINE estafet_team *team_of(ompi_communicator_t *comm)
{
    /* Acquire, with the release in make_team. */
    estafet_team *team = __atomic_load_n(&comm->c_pml_comm->team, __ATOMIC_ACQUIRE);
    return LIKELY(team) ? team : make_team(comm);
}

ALWAYS_INLINE bool cached_peer(ompi_communicator_t *comm, int rank, uint32_t *peer)
{
    /* Acquire, with the release in resolve_rank. */
    *peer = __atomic_load_n(comm->c_pml_comm->peers + rank, __ATOMIC_ACQUIRE) - 1;
    return LIKELY(*peer != UINT32_MAX);
}

ALWAYS_INLINE int find_peer(ompi_communicator_t *comm, int rank, uint32_t *peer)
{
    int error = OMPI_SUCCESS;
    while (error == OMPI_SUCCESS && !cached_peer(comm, rank, peer)) error = resolve_rank(comm, rank);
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
    if (rank != MPI_ANY_SOURCE) return find_peer(comm, rank, &route->peer);
    /* Relaxed: the declaration itself is under the engine's lock, and a second one does no harm. */
    return __atomic_load_n(&comm->c_pml_comm->is_declared, __ATOMIC_RELAXED) ? OMPI_SUCCESS : declare_members(comm);
}

/* A buffer as MPI gives it. */
typedef struct {
    const void *base;
    size_t count;
    ompi_datatype_t *type;
} data_t;

/* gpu.c */

/* The host accepts buffers in GPU memory, so each buffer has to be looked up. */
extern bool accepts_gpu_buffers;

bool gpu_init(void);
void gpu_fini(void);
bool is_gpu_address(const void *address);

ALWAYS_INLINE bool is_on_gpu(data_t data)
{
    return UNLIKELY(accepts_gpu_buffers) && data.count * data.type->size > 0 &&
           is_gpu_address((const void *)((uintptr_t)data.base + data.type->true_lb));
}

/* A transfer between GPU memory and the engine, a part at a time. */
typedef struct staging_t staging_t;

/* Null without memory. `buffer` is then what the engine is given. */
staging_t *begin_staging(data_t data, bool is_receive, estafet_buffer *buffer);
/* Copies what is left of a receive, and frees `staging`, which may be null. */
void end_staging(staging_t *staging);

/* datatype.c */

void datatypes_init(void);
COLD const estafet_layout *make_layout(ompi_datatype_t *type);
/* These copy between a buffer, which may be in GPU memory, and its packed bytes. */
int pack(data_t data, void *into);
int unpack(data_t data, const void *from);

/* Null without memory. */
ALWAYS_INLINE const estafet_layout *layout_of(ompi_datatype_t *type)
{
    /* Acquire, with the release in make_layout. */
    const uintptr_t known = __atomic_load_n(&type->pml_data, __ATOMIC_ACQUIRE);
    return LIKELY(known) ? (const estafet_layout *)known : make_layout(type);
}

ALWAYS_INLINE bool is_gapless(const ompi_datatype_t *type)
{
    const int gapless = OPAL_DATATYPE_FLAG_CONTIGUOUS | OPAL_DATATYPE_FLAG_NO_GAPS;
    return LIKELY((type->flags & gapless) == gapless);
}

/* For contiguous data. */
ALWAYS_INLINE estafet_buffer contiguous_buffer(data_t data)
{
    return (estafet_buffer){(void *)((uintptr_t)data.base + data.type->true_lb), data.count * data.type->size, NULL};
}

/* Describes `data` in `buffer`, if it is contiguous. */
ALWAYS_INLINE bool is_contiguous(data_t data, estafet_buffer *buffer)
{
    *buffer = contiguous_buffer(data);
    return is_gapless(data.type) || buffer->len == 0 ||
           (data.count == 1 && (data.type->flags & OPAL_DATATYPE_FLAG_CONTIGUOUS));
}

/* A buffer as the engine takes it. All but `staging` is needed only for the call that starts an operation. */
typedef struct {
    estafet_buffer buffer;
    estafet_strided strided;
    staging_t *staging;
} buffer_t;

/* Where a buffer is, and for GPU memory which way its bytes go. */
typedef enum { IN_HOST, FROM_GPU, TO_GPU } place_t;

ALWAYS_INLINE int describe(data_t data, place_t place, buffer_t *into)
{
    into->staging = NULL;
    if (UNLIKELY(place != IN_HOST)) {
        into->staging = begin_staging(data, place == TO_GPU, &into->buffer);
        return into->staging ? OMPI_SUCCESS : OMPI_ERR_OUT_OF_RESOURCE;
    }
    if (is_contiguous(data, &into->buffer)) return OMPI_SUCCESS;
    into->strided = (estafet_strided){(void *)data.base, data.count, layout_of(data.type)};
    into->buffer = estafet_strided_buffer(&into->strided);
    return into->strided.layout ? OMPI_SUCCESS : OMPI_ERR_OUT_OF_RESOURCE;
}

/* pending.c */

/* A request that is not a message's. It may begin a larger structure. */
typedef struct pending_t {
    estafet_callback callback;
    ompi_request_t *request;
    /* Returns the request's error. It runs before the request completes. */
    int (*finish)(struct pending_t *pending, estafet_code code);
} pending_t;

/* Zeroed, with `size` bytes, or null without memory. The error handler of `object` applies to its request. */
void *new_pending(size_t size, unsigned type, void *object, ompi_request_t **out);
int free_pending_request(ompi_request_t **handle);

/* send.c */

/* Each sets its functions in the module. The short cuts look no buffer up, so a host with GPUs gets other ones. */
void provide_sends(mca_pml_base_module_t *module);

/* receive.c */

void provide_receives(mca_pml_base_module_t *module);

/* wait.c */

void hook_waits(void);
void unhook_waits(void);

/* progress.c */

/* Our own, which all communicators share, or null. */
extern mca_coll_base_module_t *collective_module;
extern int32_t calls_until_progress;
/* The pending requests of the host's non-blocking collectives. */
extern int32_t collective_requests;
/* The windows that the host does not have to drive: ours, and MPI_WIN_NULL. */
extern int32_t quiet_windows;
/* The waits under way for requests whose events would not wake us. */
extern int32_t foreign_waits;

/* Runs opal_progress. Returns true while the host has work that cannot wake a sleeping wait. */
bool drive_host(void *unused);
/* Drives the host for a send or the start of a receive, if that concerns it. */
void note_start(int tag);
/* A message of a non-blocking collective has begun or ended. */
void note_collective_message(void);
/* Whether a request or a module is that of libnbc, whose collectives advance only by our messages. */
bool is_libnbc(const void *object);

/* The first such tag differs between releases, and comes after those of the blocking collectives. */
ALWAYS_INLINE bool is_collective_tag(int64_t tag)
{
    return UNLIKELY(tag < MCA_COLL_BASE_TAG_SCATTERV && tag >= MCA_COLL_BASE_TAG_NONBLOCKING_END);
}

ALWAYS_INLINE bool has_host_windows(void)
{
    return ompi_mpi_windows.size - ompi_mpi_windows.number_free > __atomic_load_n(&quiet_windows, __ATOMIC_RELAXED);
}

/* For a call that waits for something, or asks about it. Relaxed: a count that threads lose does no harm. */
ALWAYS_INLINE void drive_host_if_due(void)
{
    const int32_t calls = __atomic_load_n(&calls_until_progress, __ATOMIC_RELAXED) - 1;
    __atomic_store_n(&calls_until_progress, calls, __ATOMIC_RELAXED);
    if (UNLIKELY(calls < 0 || has_host_windows())) drive_host(NULL);
}

/* Whether a send, or the start of a receive, has to call `note_start`. Without need they poll nothing, since that would
 * make messages unexpected. */
ALWAYS_INLINE bool concerns_host(int tag)
{
    return UNLIKELY(__atomic_load_n(&calls_until_progress, __ATOMIC_RELAXED) <= 0 || has_host_windows() ||
                    is_collective_tag(tag));
}

#pragma GCC visibility pop

#endif
