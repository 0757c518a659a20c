/* The collectives that move a block for each rank. Arguments that MPI calls insignificant on a rank are not looked at.
 */
#include "coll.h"

/* In place of a root. */
#define ALL_RANKS (-1)

static const packed_t NOTHING;

ALWAYS_INLINE estafet_block nth_block(estafet_block all, size_t index, size_t len)
{
    return (estafet_block){(char *)all.data + index * len, len};
}

ALWAYS_INLINE int gather_to(data_t own, data_t block, int root, ompi_communicator_t *comm)
{
    const bool receives = root == ALL_RANKS || root == comm->c_my_rank, is_in_place = own.base == MPI_IN_PLACE;
    const size_t len = receives ? block.count * block.type->size : own.count * own.type->size;
    if (len == 0) return OMPI_SUCCESS;
    const access_t access = is_in_place ? READS | WRITES : WRITES;
    packed_t input = NOTHING, all = NOTHING;
    int error = receives ? open_packed((data_t){block.base, block.count * size_of(comm), block.type}, access, &all) : 0;
    if (is_in_place) input.block = nth_block(all.block, comm->c_my_rank, len);
    else if (error == OMPI_SUCCESS) error = open_packed(own, READS, &input);
    if (error == OMPI_SUCCESS)
        error = result_of(root == ALL_RANKS ? estafet_allgather(enter(comm), input.block, all.block)
                                            : estafet_gather(enter(comm), input.block, all.block, root));
    return close_packed(&all, access, close_packed(&input, READS, error));
}

static int gather(const void *input, int input_count, ompi_datatype_t *input_type, void *output, int count,
                  ompi_datatype_t *type, int root, ompi_communicator_t *comm, MODULE)
{
    return gather_to((data_t){input, input_count, input_type}, (data_t){output, count, type}, root, comm);
}

static int allgather(const void *input, int input_count, ompi_datatype_t *input_type, void *output, int count,
                     ompi_datatype_t *type, ompi_communicator_t *comm, MODULE)
{
    return gather_to((data_t){input, input_count, input_type}, (data_t){output, count, type}, ALL_RANKS, comm);
}

static int scatter(const void *input, int count, ompi_datatype_t *type, void *output, int output_count,
                   ompi_datatype_t *output_type, int root, ompi_communicator_t *comm, MODULE)
{
    const bool is_root = root == comm->c_my_rank;
    const size_t len = is_root ? count * type->size : output_count * output_type->size;
    if (len == 0) return OMPI_SUCCESS;
    packed_t all = NOTHING, own = NOTHING;
    int error = is_root ? open_packed((data_t){input, count * size_of(comm), type}, READS, &all) : OMPI_SUCCESS;
    if (output == MPI_IN_PLACE) own.block = nth_block(all.block, root, len);
    else if (error == OMPI_SUCCESS) error = open_packed((data_t){output, output_count, output_type}, WRITES, &own);
    if (error == OMPI_SUCCESS) error = result_of(estafet_scatter(enter(comm), all.block, own.block, root));
    return close_packed(&own, WRITES, close_packed(&all, READS, error));
}

static int alltoall(const void *input, int input_count, ompi_datatype_t *input_type, void *output, int count,
                    ompi_datatype_t *type, ompi_communicator_t *comm, MODULE)
{
    if (count * type->size == 0) return OMPI_SUCCESS;
    const data_t all = {output, count * size_of(comm), type};
    packed_t from, into = NOTHING;
    int error = input == MPI_IN_PLACE
                    ? make_copy(all, READS, &from)
                    : open_packed((data_t){input, input_count * size_of(comm), input_type}, READS, &from);
    if (error == OMPI_SUCCESS) error = open_packed(all, WRITES, &into);
    if (error == OMPI_SUCCESS) error = result_of(estafet_alltoall(enter(comm), from.block, into.block));
    return close_packed(&into, WRITES, close_packed(&from, READS, error));
}

/* A buffer of a `v` form. */
typedef struct {
    const void *base;
    const int *counts, *displacements;
    ompi_datatype_t *type;
    size_t size;
    /* One for each rank. Those of a copy lie in it one after another. */
    estafet_block *blocks;
    char *copy;
} vector_t;

static data_t nth_data(const vector_t *vector, size_t rank)
{
    const ptrdiff_t offset = vector->displacements[rank] * (vector->type->ub - vector->type->lb);
    return (data_t){(const void *)((uintptr_t)vector->base + offset), vector->counts[rank], vector->type};
}

/* `close_vector` follows it, also after an error. With `needs_copy`, the blocks are never the program's own bytes. */
static int open_vector(vector_t *vector, access_t access, bool needs_copy)
{
    if ((vector->blocks = malloc(vector->size * sizeof *vector->blocks)) == NULL) return OMPI_ERR_OUT_OF_RESOURCE;
    size_t total = 0;
    for (size_t rank = 0; rank < vector->size; rank++) {
        const data_t data = nth_data(vector, rank);
        estafet_buffer buffer;
        needs_copy |= !is_contiguous(data, &buffer) || (total == 0 && is_on_gpu(data));
        vector->blocks[rank] = (estafet_block){buffer.data, buffer.len};
        total += buffer.len;
    }
    if (!needs_copy) return OMPI_SUCCESS;
    int error = (vector->copy = malloc(total + 1)) ? OMPI_SUCCESS : OMPI_ERR_OUT_OF_RESOURCE;
    for (size_t rank = 0, at = 0; error == OMPI_SUCCESS && rank < vector->size; at += vector->blocks[rank++].len) {
        vector->blocks[rank].data = vector->copy + at;
        if (access & READS) error = pack(nth_data(vector, rank), vector->copy + at);
    }
    return error;
}

static int close_vector(vector_t *vector, access_t access, int error)
{
    for (size_t rank = 0; vector->copy && access & WRITES && error == OMPI_SUCCESS && rank < vector->size; rank++)
        error = unpack(nth_data(vector, rank), vector->blocks[rank].data);
    free(vector->blocks);
    free(vector->copy);
    return error;
}

static bool is_empty(const vector_t *vector)
{
    for (size_t rank = 0; rank < vector->size; rank++)
        if (vector->counts[rank] * vector->type->size > 0) return false;
    return true;
}

static int gatherv_to(data_t own, vector_t all, int root, ompi_communicator_t *comm)
{
    const bool is_in_place = own.base == MPI_IN_PLACE;
    const access_t access = is_in_place ? READS | WRITES : WRITES;
    packed_t input = NOTHING;
    int error = root == ALL_RANKS || root == comm->c_my_rank ? open_vector(&all, access, false) : OMPI_SUCCESS;
    if (error == OMPI_SUCCESS && is_in_place) input.block = all.blocks[comm->c_my_rank];
    else if (error == OMPI_SUCCESS) error = open_packed(own, READS, &input);
    if (error == OMPI_SUCCESS)
        error = result_of(root == ALL_RANKS ? estafet_allgatherv(enter(comm), input.block, all.blocks)
                                            : estafet_gatherv(enter(comm), input.block, all.blocks, root));
    return close_vector(&all, access, close_packed(&input, READS, error));
}

static int gatherv(const void *input, int input_count, ompi_datatype_t *input_type, void *output, const int *counts,
                   const int *displacements, ompi_datatype_t *type, int root, ompi_communicator_t *comm, MODULE)
{
    const vector_t all = {output, counts, displacements, type, .size = size_of(comm)};
    return gatherv_to((data_t){input, input_count, input_type}, all, root, comm);
}

static int allgatherv(const void *input, int input_count, ompi_datatype_t *input_type, void *output, const int *counts,
                      const int *displacements, ompi_datatype_t *type, ompi_communicator_t *comm, MODULE)
{
    const vector_t all = {output, counts, displacements, type, .size = size_of(comm)};
    return is_empty(&all) ? OMPI_SUCCESS : gatherv_to((data_t){input, input_count, input_type}, all, ALL_RANKS, comm);
}

static int scatterv(const void *input, const int *counts, const int *displacements, ompi_datatype_t *type, void *output,
                    int output_count, ompi_datatype_t *output_type, int root, ompi_communicator_t *comm, MODULE)
{
    vector_t all = {input, counts, displacements, type, .size = size_of(comm)};
    packed_t own = NOTHING;
    int error = root == comm->c_my_rank ? open_vector(&all, READS, false) : OMPI_SUCCESS;
    if (error == OMPI_SUCCESS && output == MPI_IN_PLACE) own.block = all.blocks[root];
    else if (error == OMPI_SUCCESS) error = open_packed((data_t){output, output_count, output_type}, WRITES, &own);
    if (error == OMPI_SUCCESS) error = result_of(estafet_scatterv(enter(comm), all.blocks, own.block, root));
    return close_packed(&own, WRITES, close_vector(&all, READS, error));
}

static int alltoallv(const void *input, const int *input_counts, const int *input_displacements,
                     ompi_datatype_t *input_type, void *output, const int *counts, const int *displacements,
                     ompi_datatype_t *type, ompi_communicator_t *comm, MODULE)
{
    vector_t from = {input, input_counts, input_displacements, input_type, .size = size_of(comm)};
    vector_t into = {output, counts, displacements, type, .size = size_of(comm)};
    if (input == MPI_IN_PLACE) from = into;
    int error = open_vector(&from, READS, input == MPI_IN_PLACE);
    if (error == OMPI_SUCCESS) error = open_vector(&into, WRITES, false);
    if (error == OMPI_SUCCESS) error = result_of(estafet_alltoallv(enter(comm), from.blocks, into.blocks));
    return close_vector(&into, WRITES, close_vector(&from, READS, error));
}

void provide_blocks(mca_coll_base_module_t *module)
{
    module->coll_gather = gather;
    module->coll_allgather = allgather;
    module->coll_scatter = scatter;
    module->coll_alltoall = alltoall;
    module->coll_gatherv = gatherv;
    module->coll_allgatherv = allgatherv;
    module->coll_scatterv = scatterv;
    module->coll_alltoallv = alltoallv;
}
