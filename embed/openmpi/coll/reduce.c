/* Barrier, broadcast and the reductions, and their non-blocking forms. */
#include "coll.h"

/* What the engine is given of a reduction. It must not move while that goes on. */
typedef struct {
    estafet_reduction reduction;
    ompi_op_t *op;
    ompi_datatype_t *type;
    packed_t input, output;
} operands_t;

static void apply(void *state, const void *left, void *right, size_t len)
{
    const operands_t *operands = state;
    apply_op(operands->op, operands->type, left, right, len);
}

/* `close_operands` follows it, also after an error. An input that is in place starts where the output does. */
ALWAYS_INLINE int open_operands(data_t input, data_t output, ompi_op_t *op, operands_t *into)
{
    if (!find_builtin(op, input.type, &into->reduction)) {
        into->op = op;
        into->type = input.type;
        into->reduction = (estafet_reduction){.element_len = input.type->size,
                                              .apply = apply,
                                              .user_data = into,
                                              .is_commutative = op->o_flags & OMPI_OP_FLAGS_COMMUTE};
    }
    if (input.base == MPI_IN_PLACE) input.base = output.base;
    const int error = open_packed(input, READS, &into->input), second = open_packed(output, WRITES, &into->output);
    return error ? error : second;
}

ALWAYS_INLINE int close_operands(operands_t *operands, int error)
{
    return close_packed(&operands->output, WRITES, close_packed(&operands->input, READS, error));
}

static int barrier(ompi_communicator_t *comm, MODULE)
{
    return result_of(estafet_barrier(enter(comm)));
}

static int bcast(void *base, int count, ompi_datatype_t *type, int root, ompi_communicator_t *comm, MODULE)
{
    if (count * type->size == 0) return OMPI_SUCCESS;
    const access_t access = comm->c_my_rank == root ? READS : WRITES;
    packed_t data;
    int error = open_packed((data_t){base, count, type}, access, &data);
    if (error == OMPI_SUCCESS) error = result_of(estafet_bcast(enter(comm), data.block, root));
    return close_packed(&data, access, error);
}

static int reduce(const void *input, void *output, int count, ompi_datatype_t *type, ompi_op_t *op, int root,
                  ompi_communicator_t *comm, MODULE)
{
    if (count * type->size == 0) return OMPI_SUCCESS;
    const data_t result = {output, comm->c_my_rank == root ? count : 0, type};
    operands_t it;
    int error = open_operands((data_t){input, count, type}, result, op, &it);
    if (error == OMPI_SUCCESS)
        error = result_of(estafet_reduce(enter(comm), &it.reduction, it.input.block, it.output.block, root));
    return close_operands(&it, error);
}

static int allreduce(const void *input, void *output, int count, ompi_datatype_t *type, ompi_op_t *op,
                     ompi_communicator_t *comm, MODULE)
{
    if (count * type->size == 0) return OMPI_SUCCESS;
    operands_t it;
    int error = open_operands((data_t){input, count, type}, (data_t){output, count, type}, op, &it);
    if (error == OMPI_SUCCESS)
        error = result_of(estafet_allreduce(enter(comm), &it.reduction, it.input.block, it.output.block));
    return close_operands(&it, error);
}

static int reduce_scatter_block(const void *input, void *output, int count, ompi_datatype_t *type, ompi_op_t *op,
                                ompi_communicator_t *comm, MODULE)
{
    if (count * type->size == 0) return OMPI_SUCCESS;
    operands_t it;
    int error = open_operands((data_t){input, count * size_of(comm), type}, (data_t){output, count, type}, op, &it);
    if (error == OMPI_SUCCESS)
        error = result_of(estafet_reduce_scatter_block(enter(comm), &it.reduction, it.input.block, it.output.block));
    return close_operands(&it, error);
}

/* A non-blocking collective. A broadcast's buffer is the root's input, and the others' output. */
typedef struct {
    pending_t pending;
    operands_t operands;
    ompi_communicator_t *comm;
    int error;
} collective_t;

static int finish(pending_t *pending, estafet_code code)
{
    collective_t *it = (collective_t *)pending;
    const int error = close_operands(&it->operands, it->error ? it->error : result_of(code));
    if (it->operands.op != NULL) {
        release(it->operands.op);
        release(it->operands.type);
    }
    /* MPI_Comm_idup goes on in the host's progress loop. */
    note_collective_message();
    /* The error handler will need it. */
    if (error == OMPI_SUCCESS) release(it->comm);
    return error;
}

static collective_t *new_collective(ompi_communicator_t *comm, ompi_request_t **out)
{
    collective_t *it = new_pending(sizeof *it, OMPI_REQUEST_COLL, comm, out);
    if (it == NULL) return NULL;
    it->pending.finish = finish;
    it->comm = comm;
    retain(comm);
    return it;
}

/* One that could not begin ends here, and its request has the error. */
static int started_collective(collective_t *it, estafet_code code)
{
    if (code != ESTAFET_OK) it->pending.callback.run(&it->pending.callback, &(estafet_status){.code = code});
    return OMPI_SUCCESS;
}

static int ibarrier(ompi_communicator_t *comm, ompi_request_t **out, MODULE)
{
    collective_t *it = new_collective(comm, out);
    return it ? started_collective(it, estafet_ibarrier(team_of(comm), &it->pending.callback))
              : OMPI_ERR_OUT_OF_RESOURCE;
}

static int ibcast(void *base, int count, ompi_datatype_t *type, int root, ompi_communicator_t *comm,
                  ompi_request_t **out, MODULE)
{
    *out = &ompi_request_empty;
    if (count * type->size == 0) return OMPI_SUCCESS;
    collective_t *it = new_collective(comm, out);
    if (it == NULL) return OMPI_ERR_OUT_OF_RESOURCE;
    const bool is_root = comm->c_my_rank == root;
    packed_t *data = is_root ? &it->operands.input : &it->operands.output;
    it->error = open_packed((data_t){base, count, type}, is_root ? READS : WRITES, data);
    return started_collective(it, it->error ? ESTAFET_NO_MEMORY
                                            : estafet_ibcast(team_of(comm), data->block, root, &it->pending.callback));
}

static int iallreduce(const void *input, void *output, int count, ompi_datatype_t *type, ompi_op_t *op,
                      ompi_communicator_t *comm, ompi_request_t **out, MODULE)
{
    *out = &ompi_request_empty;
    if (count * type->size == 0) return OMPI_SUCCESS;
    collective_t *it = new_collective(comm, out);
    if (it == NULL) return OMPI_ERR_OUT_OF_RESOURCE;
    operands_t *operands = &it->operands;
    it->error = open_operands((data_t){input, count, type}, (data_t){output, count, type}, op, operands);
    if (operands->op != NULL) {
        retain(op);
        retain(type);
    }
    if (it->error) return started_collective(it, ESTAFET_NO_MEMORY);
    return started_collective(it, estafet_iallreduce(team_of(comm), &operands->reduction, operands->input.block,
                                                     operands->output.block, &it->pending.callback));
}

void provide_reductions(mca_coll_base_module_t *module)
{
    module->coll_barrier = barrier;
    module->coll_bcast = bcast;
    module->coll_reduce = reduce;
    module->coll_allreduce = allreduce;
    module->coll_reduce_scatter_block = reduce_scatter_block;
    module->coll_ibarrier = ibarrier;
    module->coll_ibcast = ibcast;
    module->coll_iallreduce = iallreduce;
}
