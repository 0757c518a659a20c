/* The host's four waits, moved onto the engine's wait-sync, which sleeps and knows reentrancy.
 * Once there is nothing left to wait for, the host's own function collects the results. */
#include "request.h"

static ompi_request_fns_t host;

typedef struct {
    ompi_request_t **at, **end;
} span_t;

typedef enum { OURS, OVER_OUR_MESSAGES, FOREIGN } origin_t;

/* The least that can be said of all pending requests. Files, the host's windows, generalised requests and offloaded
 * collectives advance by events that we cannot see. */
static origin_t origin_of(span_t span)
{
    origin_t origin = OURS;
    for (; span.at < span.end; span.at++) {
        const ompi_request_t *request = *span.at;
        if (request->req_type == OMPI_REQUEST_PML || request->req_free == free_pending_request || is_complete(request))
            continue;
        if (request->req_type != OMPI_REQUEST_COLL || !is_libnbc(request)) return FOREIGN;
        origin = OVER_OUR_MESSAGES;
    }
    return origin;
}

/* The short way, for when the first request of `span` has to end. */
ALWAYS_INLINE bool finish_now(bool (*done)(void *), span_t *span)
{
    do {
        if (done(span)) return true;
    } while (is_ours(*span->at) && estafet_finish_now(endpoint, ((request_t *)*span->at)->callback.request));
    return false;
}

ALWAYS_INLINE void await(bool needs_first, bool (*done)(void *), span_t *span)
{
    estafet_flush(endpoint);
    drive_host_if_due();
    if (!(needs_first ? finish_now(done, span) : done(span))) {
        const origin_t origin = origin_of(*span);
        if (origin == FOREIGN) __atomic_add_fetch(&foreign_waits, 1, __ATOMIC_RELAXED);
        /* MPI_Wait would turn an error that no request carries into a success. */
        if (estafet_wait(endpoint, done, span, -1, origin == OURS ? 0 : ESTAFET_WAIT_FOR_HOST) != ESTAFET_OK) {
            print_error("%s", estafet_last_error());
            ompi_mpi_abort(MPI_COMM_WORLD, MPI_ERR_OTHER);
        }
        if (origin == FOREIGN) __atomic_sub_fetch(&foreign_waits, 1, __ATOMIC_RELAXED);
    }
    /* Acquire, with the release that has completed each request. */
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
}

ALWAYS_INLINE bool is_inactive(const ompi_request_t *request)
{
    return request->req_state == OMPI_REQUEST_INACTIVE;
}

/* For a request that has been seen complete. */
ALWAYS_INLINE bool has_error(const ompi_request_t *request)
{
    /* Acquire, with the release that has completed it. */
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    return UNLIKELY(request->req_status.MPI_ERROR != MPI_SUCCESS) && !is_inactive(request);
}

ALWAYS_INLINE bool has_failed(const ompi_request_t *request)
{
    return is_complete(request) && has_error(request);
}

static bool any_is_done(void *state)
{
    const span_t *span = state;
    bool pending = false;
    for (ompi_request_t **at = span->at; at < span->end; at++) {
        if (is_inactive(*at)) continue;
        if (is_complete(*at)) return true;
        pending = true;
    }
    return !pending;
}

/* It moves past those that have succeeded. A failure ends the wait too: the others may depend on a peer that is gone.
 */
ALWAYS_INLINE bool all_are_done(void *state)
{
    span_t *span = state;
    ompi_request_t **at = span->at, **end = span->end;
    while (at < end && is_complete(*at) && !has_error(*at)) at++;
    span->at = at;
    if (at == end || has_failed(*at)) return true;
    for (; UNLIKELY(__atomic_load_n(&a_request_has_failed, __ATOMIC_RELAXED)) && at < end; at++)
        if (has_failed(*at)) return true;
    return false;
}

static int wait_one(ompi_request_t **request, ompi_status_public_t *status)
{
    await(true, any_is_done, &(span_t){request, request + 1});
    if (has_error(*request) || !is_ours(*request) || (*request)->req_persistent) return host.req_wait(request, status);
    if (status != MPI_STATUS_IGNORE) {
        /* A wait for one request leaves the error field alone. */
        const int untouched = status->MPI_ERROR;
        *status = (*request)->req_status;
        status->MPI_ERROR = untouched;
    }
    return free_request(request);
}

static int wait_any(size_t count, ompi_request_t **list, int *index, ompi_status_public_t *status)
{
    await(false, any_is_done, &(span_t){list, list + count});
    return host.req_wait_any(count, list, index, status);
}

static int wait_some(size_t count, ompi_request_t **list, int *done, int *indices, ompi_status_public_t *statuses)
{
    await(false, any_is_done, &(span_t){list, list + count});
    return host.req_wait_some(count, list, done, indices, statuses);
}

/* Takes the result of one request of a wait for all, and returns its error. */
static __attribute__((noinline)) int collect(ompi_request_t **handle, ompi_status_public_t *status)
{
    int error = MPI_SUCCESS;
    if (status != MPI_STATUS_IGNORE) *status = ompi_status_empty;
    if (!is_inactive(*handle)) error = is_complete(*handle) ? host.req_wait(handle, status) : MPI_ERR_PENDING;
    if (status != MPI_STATUS_IGNORE) status->MPI_ERROR = error;
    return error;
}

/* Takes the result of a request that has succeeded, if there is a short way to. */
ALWAYS_INLINE bool collect_success(spares_t *spares, ompi_request_t **handle, ompi_status_public_t *status)
{
    ompi_request_t *request = *handle;
    if (status != MPI_STATUS_IGNORE) *status = request->req_status;
    if (request == &ompi_request_empty || recycle(spares, request)) *handle = MPI_REQUEST_NULL;
    else if (request->req_persistent && is_ours(request) && !is_inactive(request))
        request->req_state = OMPI_REQUEST_INACTIVE;
    else return false;
    return true;
}

/* The requests before `succeeded` have. */
ALWAYS_INLINE int collect_all(spares_t *spares, span_t span, ompi_request_t **succeeded, ompi_status_public_t *status)
{
    int error = MPI_SUCCESS;
    for (; span.at < span.end; span.at++, status += status != MPI_STATUS_IGNORE)
        if (!(span.at < succeeded && collect_success(spares, span.at, status)) &&
            collect(span.at, status) != MPI_SUCCESS)
            error = MPI_ERR_IN_STATUS;
    return error;
}

/* This one collects for itself: with threads, the host's never returns if a request has failed before it is called. */
static int wait_all(size_t count, ompi_request_t **list, ompi_status_public_t *statuses)
{
    const span_t all = {list, list + count};
    span_t pending = all;
    await(true, all_are_done, &pending);
    if (opal_uses_threads) return collect_all(&thread_spares, all, pending.at, statuses);
    return collect_all(&process_spares, all, pending.at, statuses);
}

/* Whether some request is pending, and all that are pending are ours. Unless the test is `for_all`, none has ended. */
ALWAYS_INLINE bool only_ours_are_pending(span_t span, bool for_all)
{
    bool pending = false;
    for (; span.at < span.end; span.at++) {
        const ompi_request_t *request = *span.at;
        if (is_inactive(request) || (for_all && is_complete(request))) continue;
        if (!is_ours(request) || is_complete(request)) return false;
        pending = true;
    }
    return pending;
}

/* The short way for a test that finds nothing, as nearly all do. The host's would yield if it has been told to. With
 * false, its function must follow, which makes progress only for requests that are pending. */
ALWAYS_INLINE bool is_in_vain(size_t count, ompi_request_t **list, bool for_all)
{
    drive_host_if_due();
    if (!opal_progress_yield_when_idle && only_ours_are_pending((span_t){list, list + count}, for_all) &&
        !estafet_poll(endpoint))
        return true;
    estafet_flush(endpoint);
    return false;
}

static int test_one(ompi_request_t **request, int *done, ompi_status_public_t *status)
{
    if (!is_in_vain(1, request, false)) return host.req_test(request, done, status);
    *done = false;
    return OMPI_SUCCESS;
}

static int test_any(size_t count, ompi_request_t **list, int *index, int *done, ompi_status_public_t *status)
{
    if (!is_in_vain(count, list, false)) return host.req_test_any(count, list, index, done, status);
    *index = MPI_UNDEFINED;
    *done = false;
    return OMPI_SUCCESS;
}

static int test_some(size_t count, ompi_request_t **list, int *done, int *indices, ompi_status_public_t *statuses)
{
    if (!is_in_vain(count, list, false)) return host.req_test_some(count, list, done, indices, statuses);
    *done = 0;
    return OMPI_SUCCESS;
}

static int test_all(size_t count, ompi_request_t **list, int *done, ompi_status_public_t *statuses)
{
    if (!is_in_vain(count, list, true)) return host.req_test_all(count, list, done, statuses);
    *done = false;
    return OMPI_SUCCESS;
}

void hook_waits(void)
{
    host = ompi_request_functions;
    ompi_request_functions.req_wait = wait_one;
    ompi_request_functions.req_wait_any = wait_any;
    ompi_request_functions.req_wait_some = wait_some;
    ompi_request_functions.req_wait_all = wait_all;
    ompi_request_functions.req_test = test_one;
    ompi_request_functions.req_test_any = test_any;
    ompi_request_functions.req_test_some = test_some;
    ompi_request_functions.req_test_all = test_all;
}

void unhook_waits(void)
{
    if (host.req_wait != NULL) ompi_request_functions = host;
}
