/* Put, get and the accumulates. The host's bindings have dealt with MPI_PROC_NULL. */
#include "osc.h"

/* Bytes of a window, as MPI gives them. */
typedef struct {
    int rank;
    ptrdiff_t displacement;
    int count;
    ompi_datatype_t *type;
} remote_t;

/* A buffer of the origin's. One in GPU memory is copied, and the operation then ends before the call returns. */
typedef struct {
    buffer_t described;
    packed_t copy;
} local_t;

static const data_t NO_DATA = {NULL, 0, &ompi_mpi_byte};

ALWAYS_INLINE int describe_target(remote_t remote, estafet_target *into)
{
    estafet_buffer buffer;
    const bool has_gaps = !is_contiguous((data_t){NULL, remote.count, remote.type}, &buffer);
    *into = (estafet_target){remote.rank, remote.displacement, remote.type->true_lb, buffer.len, NULL};
    if (LIKELY(!has_gaps)) return OMPI_SUCCESS;
    *into = (estafet_target){remote.rank, remote.displacement, 0, remote.count, layout_of(remote.type)};
    return into->layout ? OMPI_SUCCESS : OMPI_ERR_OUT_OF_RESOURCE;
}

/* `close_local` follows it, also after an error. */
ALWAYS_INLINE int open_local(data_t data, access_t access, local_t *into)
{
    into->copy.original.type = NULL;
    if (!is_on_gpu(data)) return describe(data, IN_HOST, &into->described);
    const int error = make_copy(data, access, &into->copy);
    into->described.buffer = (estafet_buffer){into->copy.block.data, into->copy.block.len, NULL};
    return error;
}

ALWAYS_INLINE int close_local(local_t *local, access_t access, int rank, ompi_win_t *win, int error)
{
    if (LIKELY(local->copy.original.type == NULL)) return error;
    if (error == OMPI_SUCCESS)
        error =
            result_on(win, estafet_flush_window(window_of(win), rank, ESTAFET_FLUSH_LOCAL | ESTAFET_FLUSH_ANY_EPOCH));
    return end_copy(&local->copy, access, error);
}

/* Whether the engine's fast paths may be tried: both ends are the same bytes without gaps, in host memory. */
ALWAYS_INLINE bool is_plain(data_t data, remote_t remote)
{
    return LIKELY(data.type == remote.type && data.count == (size_t)remote.count && is_gapless(data.type) &&
                  data.type->true_lb == 0 && !accepts_gpu_buffers);
}

static __attribute__((noinline)) int transfer(data_t data, access_t access, remote_t remote, ompi_win_t *win)
{
    estafet_target target;
    local_t local;
    int error = open_local(data, access, &local);
    if (error == OMPI_SUCCESS) error = describe_target(remote, &target);
    if (error == OMPI_SUCCESS)
        error = result_on(
            win, (access == READS ? estafet_put : estafet_get)(window_of(win), &target, &local.described.buffer));
    return close_local(&local, access, remote.rank, win, error);
}

static int put(const void *base, int count, ompi_datatype_t *type, int rank, ptrdiff_t displacement, int target_count,
               ompi_datatype_t *target_type, ompi_win_t *win)
{
    const data_t data = {base, count, type};
    const remote_t remote = {rank, displacement, target_count, target_type};
    if (is_plain(data, remote) && estafet_put_now(window_of(win), rank, displacement, base, count * type->size))
        return OMPI_SUCCESS;
    return transfer(data, READS, remote, win);
}

static int get(void *base, int count, ompi_datatype_t *type, int rank, ptrdiff_t displacement, int target_count,
               ompi_datatype_t *target_type, ompi_win_t *win)
{
    const data_t data = {base, count, type};
    const remote_t remote = {rank, displacement, target_count, target_type};
    if (is_plain(data, remote) && estafet_get_now(window_of(win), rank, displacement, base, count * type->size))
        return OMPI_SUCCESS;
    return transfer(data, WRITES, remote, win);
}

/* Without a `result`, nothing is fetched. */
static __attribute__((noinline)) int start_update(data_t data, const data_t *result, remote_t remote, ompi_op_t *op,
                                                  ompi_win_t *win)
{
    const ompi_datatype_t *element = remote.type;
    if (!(element->flags & OMPI_DATATYPE_FLAG_PREDEFINED))
        element = ompi_datatype_get_single_predefined_type_from_args(remote.type);
    if (remote.count * remote.type->size == 0) return OMPI_SUCCESS;
    if (element == NULL) return MPI_ERR_TYPE;
    estafet_reduction reduction;
    if (!describe_update(op, element, &reduction)) return MPI_ERR_OP;

    estafet_target target;
    local_t from, into;
    int error = open_local(reduction.op == ESTAFET_OP_KEEP ? NO_DATA : data, READS, &from);
    const int second = open_local(result ? *result : NO_DATA, WRITES, &into);
    if (error == OMPI_SUCCESS) error = second ? second : describe_target(remote, &target);
    if (error == OMPI_SUCCESS)
        error = result_on(win, estafet_accumulate(window_of(win), &target, &reduction, &from.described.buffer,
                                                  result ? &into.described.buffer : NULL));
    return close_local(&into, WRITES, remote.rank, win, close_local(&from, READS, remote.rank, win, error));
}

ALWAYS_INLINE int update(data_t data, const data_t *result, remote_t remote, ompi_op_t *op, ompi_win_t *win)
{
    estafet_reduction reduction;
    if (remote.count == 1 && is_plain(data, remote) && (result == NULL || is_plain(*result, remote)) &&
        find_builtin(op, remote.type, &reduction) &&
        estafet_accumulate_now(window_of(win), remote.rank, remote.displacement, &reduction, data.base,
                               result ? (void *)result->base : NULL))
        return OMPI_SUCCESS;
    return start_update(data, result, remote, op, win);
}

static int accumulate(const void *base, int count, ompi_datatype_t *type, int rank, ptrdiff_t displacement,
                      int target_count, ompi_datatype_t *target_type, ompi_op_t *op, ompi_win_t *win)
{
    return update((data_t){base, count, type}, NULL, (remote_t){rank, displacement, target_count, target_type}, op,
                  win);
}

static int get_accumulate(const void *base, int count, ompi_datatype_t *type, void *result, int result_count,
                          ompi_datatype_t *result_type, int rank, ptrdiff_t displacement, int target_count,
                          ompi_datatype_t *target_type, ompi_op_t *op, ompi_win_t *win)
{
    const remote_t remote = {rank, displacement, target_count, target_type};
    return update((data_t){base, count, type}, &(data_t){result, result_count, result_type}, remote, op, win);
}

static int fetch_and_op(const void *base, void *result, ompi_datatype_t *type, int rank, ptrdiff_t displacement,
                        ompi_op_t *op, ompi_win_t *win)
{
    return update((data_t){base, 1, type}, &(data_t){result, 1, type}, (remote_t){rank, displacement, 1, type}, op,
                  win);
}

static int compare_and_swap(const void *desired, const void *expected, void *result, ompi_datatype_t *type, int rank,
                            ptrdiff_t displacement, ompi_win_t *win)
{
    const estafet_target target = {rank, displacement, 0, type->size, NULL};
    if (!is_gapless(type) || type->true_lb != 0) return MPI_ERR_TYPE;
    const void *const bases[] = {desired, expected, result};
    const access_t accesses[] = {READS, READS, WRITES};
    local_t locals[3];
    int error = OMPI_SUCCESS;
    for (size_t at = 0; at < 3; at++)
        if (open_local((data_t){bases[at], 1, type}, accesses[at], locals + at)) error = OMPI_ERR_OUT_OF_RESOURCE;
    if (error == OMPI_SUCCESS)
        error =
            result_on(win, estafet_compare_and_swap(window_of(win), &target, locals[0].described.buffer.data,
                                                    locals[1].described.buffer.data, locals[2].described.buffer.data));
    for (size_t at = 0; at < 3; at++) error = close_local(locals + at, accesses[at], rank, win, error);
    return error;
}

static int finish(pending_t *pending, estafet_code code)
{
    return result_on(pending->request->req_object, code);
}

/* Gives an operation that has started, unless there is an `error`, its request. */
static int with_request(int error, int rank, ompi_win_t *win, ompi_request_t **out)
{
    if (error != OMPI_SUCCESS) return error;
    pending_t *pending = new_pending(sizeof *pending, OMPI_REQUEST_WIN, win, out);
    if (pending == NULL) return OMPI_ERR_OUT_OF_RESOURCE;
    pending->finish = finish;
    return result_on(win, estafet_notify(window_of(win), rank, &pending->callback));
}

static int rput(const void *base, int count, ompi_datatype_t *type, int rank, ptrdiff_t displacement, int target_count,
                ompi_datatype_t *target_type, ompi_win_t *win, ompi_request_t **out)
{
    return with_request(put(base, count, type, rank, displacement, target_count, target_type, win), rank, win, out);
}

static int rget(void *base, int count, ompi_datatype_t *type, int rank, ptrdiff_t displacement, int target_count,
                ompi_datatype_t *target_type, ompi_win_t *win, ompi_request_t **out)
{
    return with_request(get(base, count, type, rank, displacement, target_count, target_type, win), rank, win, out);
}

static int raccumulate(const void *base, int count, ompi_datatype_t *type, int rank, ptrdiff_t displacement,
                       int target_count, ompi_datatype_t *target_type, ompi_op_t *op, ompi_win_t *win,
                       ompi_request_t **out)
{
    return with_request(accumulate(base, count, type, rank, displacement, target_count, target_type, op, win), rank,
                        win, out);
}

static int rget_accumulate(const void *base, int count, ompi_datatype_t *type, void *result, int result_count,
                           ompi_datatype_t *result_type, int rank, ptrdiff_t displacement, int target_count,
                           ompi_datatype_t *target_type, ompi_op_t *op, ompi_win_t *win, ompi_request_t **out)
{
    const int error = get_accumulate(base, count, type, result, result_count, result_type, rank, displacement,
                                     target_count, target_type, op, win);
    return with_request(error, rank, win, out);
}

void provide_operations(ompi_osc_base_module_t *module)
{
    module->osc_put = put;
    module->osc_get = get;
    module->osc_accumulate = accumulate;
    module->osc_get_accumulate = get_accumulate;
    module->osc_fetch_and_op = fetch_and_op;
    module->osc_compare_and_swap = compare_and_swap;
    module->osc_rput = rput;
    module->osc_rget = rget;
    module->osc_raccumulate = raccumulate;
    module->osc_rget_accumulate = rget_accumulate;
}
