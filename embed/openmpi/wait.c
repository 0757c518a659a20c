/* The host's four waits, moved onto the engine's wait-sync, which sleeps and knows reentrancy.
 * Once there is nothing left to wait for, the host's own function collects the results. */
#include "pml_estafet.h"

#include "ompi/win/win.h"
#include "opal/runtime/opal_progress.h"

static ompi_request_fns_t host;

bool drive_host(void)
{
    opal_progress();
    /* One-sided traffic comes through the host's own transports. The first entry is MPI_WIN_NULL. */
    return ompi_mpi_windows.size - ompi_mpi_windows.number_free > 1;
}

/* Whether only our messages can complete it, if it is not complete from the start. Files,
 * windows and generalised requests would not wake us, so the host waits for those. */
ALWAYS_INLINE bool is_ours(const ompi_request_t *request)
{
    const unsigned ours = 1u << OMPI_REQUEST_PML | 1u << OMPI_REQUEST_COLL | 1u << OMPI_REQUEST_NULL | 1u << OMPI_REQUEST_NOOP;
    return ours >> request->req_type & 1;
}

static bool are_ours(size_t count, ompi_request_t **list)
{
    for (size_t i = 0; i < count; i++)
        if (!is_ours(list[i])) return false;
    return true;
}

ALWAYS_INLINE bool is_inactive(const ompi_request_t *request)
{
    return request->req_state == OMPI_REQUEST_INACTIVE;
}

typedef struct {
    ompi_request_t **at, **end;
    int32_t failures_seen;
} span_t;

ALWAYS_INLINE int await(bool (*done)(void *), void *state)
{
    if (!done(state) && !estafet_wait(endpoint, done, state))
        return error_code_of(&(estafet_status){.outcome = ESTAFET_TOO_DEEP});
    /* With the write barrier before ompi_request_complete. */
    opal_atomic_rmb();
    return OMPI_SUCCESS;
}

static bool one_is_done(void *request)
{
    return REQUEST_COMPLETE((ompi_request_t *)request);
}

static bool any_is_done(void *state)
{
    const span_t *span = state;
    bool pending = false;
    for (ompi_request_t **at = span->at; at < span->end; at++) {
        if (is_inactive(*at)) continue;
        if (REQUEST_COMPLETE(*at)) return true;
        pending = true;
    }
    return !pending;
}

static COLD bool any_has_failed(const span_t *span)
{
    for (ompi_request_t **at = span->at; at < span->end; at++)
        if (!is_inactive(*at) && REQUEST_COMPLETE(*at) && (*at)->req_status.MPI_ERROR != MPI_SUCCESS) return true;
    return false;
}

/* A failure ends the wait too: the others may depend on the peer that is gone. */
static bool all_are_done(void *state)
{
    span_t *span = state;
    ompi_request_t **at = span->at, **end = span->end;
    while (at < end && REQUEST_COMPLETE(*at) && (OPAL_LIKELY((*at)->req_status.MPI_ERROR == MPI_SUCCESS) || is_inactive(*at))) at++;
    span->at = at;
    if (at == end) return true;
    /* Acquire, with the release in request.c. */
    int32_t failures = __atomic_load_n(&failed_requests, __ATOMIC_ACQUIRE);
    if (OPAL_UNLIKELY(failures != span->failures_seen)) {
        if (any_has_failed(span)) return true;
        span->failures_seen = failures;
    }
    return false;
}

static int wait_one(ompi_request_t **request, ompi_status_public_t *status)
{
    int error = is_ours(*request) ? await(one_is_done, *request) : OMPI_SUCCESS;
    return error ? error : host.req_wait(request, status);
}

static int await_any(size_t count, ompi_request_t **list)
{
    return are_ours(count, list) ? await(any_is_done, &(span_t){list, list + count, 0}) : OMPI_SUCCESS;
}

static int wait_any(size_t count, ompi_request_t **list, int *index, ompi_status_public_t *status)
{
    int error = await_any(count, list);
    return error ? error : host.req_wait_any(count, list, index, status);
}

static int wait_some(size_t count, ompi_request_t **list, int *done, int *indices, ompi_status_public_t *statuses)
{
    int error = await_any(count, list);
    return error ? error : host.req_wait_some(count, list, done, indices, statuses);
}

/* Takes the result of one request of a wait for all, and returns its error. */
static __attribute__((noinline)) int collect(ompi_request_t **handle, ompi_status_public_t *status)
{
    ompi_request_t *request = *handle;
    const bool ended = !is_inactive(request) && REQUEST_COMPLETE(request);
    opal_atomic_rmb();
    const int error = ended ? request->req_status.MPI_ERROR : is_inactive(request) ? MPI_SUCCESS : MPI_ERR_PENDING;
    if (status != MPI_STATUS_IGNORE) {
        *status = ended ? request->req_status : ompi_status_empty;
        status->MPI_ERROR = error;
    }
    if (ended && request->req_persistent) request->req_state = OMPI_REQUEST_INACTIVE;
    else if (ended && error == MPI_SUCCESS) ompi_request_free(handle);
    return error;
}

/* This one collects for itself: with threads, the host's never returns if a request has failed before it is called. */
static int wait_all(size_t count, ompi_request_t **list, ompi_status_public_t *statuses)
{
    if (!are_ours(count, list)) return host.req_wait_all(count, list, statuses);
    span_t span = {list, list + count, 0};
    int error = await(all_are_done, &span);
    if (error != OMPI_SUCCESS) return error;
    for (size_t i = 0; i < count; i++) {
        ompi_status_public_t *status = statuses == MPI_STATUSES_IGNORE ? MPI_STATUS_IGNORE : statuses + i;
        /* Those that the wait has got past have succeeded. */
        if (list[i] == &ompi_request_empty || (list + i < span.at && recycle(list[i]))) {
            if (status != MPI_STATUS_IGNORE) *status = list[i]->req_status;
            list[i] = MPI_REQUEST_NULL;
        } else if (collect(list + i, status) != MPI_SUCCESS) {
            error = MPI_ERR_IN_STATUS;
        }
    }
    return error;
}

void hook_waits(void)
{
    host = ompi_request_functions;
    ompi_request_functions.req_wait = wait_one;
    ompi_request_functions.req_wait_any = wait_any;
    ompi_request_functions.req_wait_some = wait_some;
    ompi_request_functions.req_wait_all = wait_all;
}

void unhook_waits(void)
{
    if (host.req_wait != NULL) ompi_request_functions = host;
}
