/* MPI's operations. The engine has loops for the common ones on the common types, and calls the host's for the rest. */
#include "common.h"

#define COUNT(array) (sizeof array / sizeof *array)
/* Elements with gaps are combined in pieces that span about this many bytes. */
#define PIECE_LEN (8 << 10)
#define ALIGNMENT _Alignof(max_align_t)

/* All that an accumulate may have, those of the engine first. */
static ompi_op_t *const ops[] = {
    [ESTAFET_OP_SUM] = &ompi_mpi_op_sum,
    [ESTAFET_OP_PRODUCT] = &ompi_mpi_op_prod,
    [ESTAFET_OP_MIN] = &ompi_mpi_op_min,
    [ESTAFET_OP_MAX] = &ompi_mpi_op_max,
    [ESTAFET_OP_BIT_AND] = &ompi_mpi_op_band,
    [ESTAFET_OP_BIT_OR] = &ompi_mpi_op_bor,
    [ESTAFET_OP_BIT_XOR] = &ompi_mpi_op_bxor,
    &ompi_mpi_op_land,
    &ompi_mpi_op_lor,
    &ompi_mpi_op_lxor,
    &ompi_mpi_op_minloc,
    &ompi_mpi_op_maxloc,
};

/* The commonest come first. */
#define NUMBER(name, kind)                                                                                             \
    {                                                                                                                  \
        &ompi_mpi_##name, ESTAFET_NUMBER_##kind                                                                        \
    }
static const struct {
    const ompi_datatype_t *type;
    uint32_t kind;
} numbers[] = {
    NUMBER(double, FLOAT),
    NUMBER(int, SIGNED),
    NUMBER(long, SIGNED),
    NUMBER(float, FLOAT),
    NUMBER(dblprec, FLOAT),
    NUMBER(integer, SIGNED),
    NUMBER(long_long_int, SIGNED),
    NUMBER(int64_t, SIGNED),
    NUMBER(uint64_t, UNSIGNED),
    NUMBER(unsigned_long, UNSIGNED),
    NUMBER(unsigned, UNSIGNED),
    NUMBER(real, FLOAT),
    NUMBER(real8, FLOAT),
    NUMBER(real4, FLOAT),
    NUMBER(integer8, SIGNED),
    NUMBER(integer4, SIGNED),
    NUMBER(int32_t, SIGNED),
    NUMBER(uint32_t, UNSIGNED),
    NUMBER(unsigned_long_long, UNSIGNED),
    NUMBER(byte, UNSIGNED),
    NUMBER(short, SIGNED),
    NUMBER(unsigned_short, UNSIGNED),
    NUMBER(signed_char, SIGNED),
    NUMBER(unsigned_char, UNSIGNED),
    NUMBER(int16_t, SIGNED),
    NUMBER(uint16_t, UNSIGNED),
    NUMBER(int8_t, SIGNED),
    NUMBER(uint8_t, UNSIGNED),
};

/* Past the last for an operation that is not among them. */
static uint32_t index_of(const ompi_op_t *op)
{
    uint32_t index = ESTAFET_OP_SUM;
    while (index < COUNT(ops) && ops[index] != op) index++;
    return index;
}

bool find_builtin(const ompi_op_t *op, const ompi_datatype_t *type, estafet_reduction *into)
{
    const uint32_t index = index_of(op);
    /* A build may have given Fortran's types 16 bytes. */
    if (index > ESTAFET_OP_BIT_XOR || type->size > sizeof(uint64_t)) return false;
#pragma GCC unroll 32
    for (size_t at = 0; at < COUNT(numbers); at++) {
        if (numbers[at].type != type) continue;
        *into = (estafet_reduction){.op = index, .number = numbers[at].kind, .element_len = type->size};
        return true;
    }
    return false;
}

/* The host's loops and the program's take elements as they lie in a buffer of that type. */
static void apply_to_unpacked(ompi_op_t *op, ompi_datatype_t *type, const char *left, char *right, size_t count)
{
    const ptrdiff_t extent = type->ub - type->lb;
    const size_t stride = (size_t)labs(extent), fitting = PIECE_LEN / (stride > type->size ? stride : type->size);
    const size_t most = fitting == 0 || extent == 0 ? 1 : fitting < count ? fitting : count;
    const ptrdiff_t last = (ptrdiff_t)(most - 1) * extent;
    /* A multiple of the alignment, so that the origins are aligned too. */
    const ptrdiff_t lowest = (type->true_lb + (last < 0 ? last : 0)) & -(ptrdiff_t)ALIGNMENT;
    /* A loop may copy whole structures, with the padding at the end of the last. */
    const ptrdiff_t highest =
        type->true_ub + (last > 0 ? last : 0) + (ptrdiff_t)(stride < PIECE_LEN ? stride : PIECE_LEN);
    const size_t span = ((size_t)(highest - lowest) + ALIGNMENT) & -ALIGNMENT;
    char *room = malloc(2 * span);
    const estafet_layout *layout = layout_of(type);
    if (room == NULL || layout == NULL) {
        print_error("there is no memory for the %zu bytes that a reduction's datatype spans", 2 * span);
        ompi_mpi_abort(MPI_COMM_WORLD, MPI_ERR_NO_MEM);
        return;
    }
    for (size_t done = 0; done < count; done += most) {
        const size_t piece = count - done < most ? count - done : most, at = done * type->size,
                     len = piece * type->size;
        const estafet_strided first = {(void *)((uintptr_t)room - lowest), piece, layout};
        const estafet_strided second = {(void *)((uintptr_t)room + span - lowest), piece, layout};
        estafet_unpack(&first, 0, left + at, len);
        estafet_unpack(&second, 0, right + at, len);
        mca_coll_base_reduce_local(first.origin, second.origin, (int)piece, type, op, NULL);
        estafet_pack(&second, 0, right + at, len);
    }
    free(room);
}

void apply_op(ompi_op_t *op, ompi_datatype_t *type, const void *left, void *right, size_t len)
{
    const size_t count = len / type->size;
    /* No type needs more alignment than the greatest power of two in its size. */
    const bool is_aligned = (((uintptr_t)left | (uintptr_t)right) & ((type->size & -type->size) - 1) % ALIGNMENT) == 0;
    if (is_gapless(type) && type->true_lb == 0 && is_aligned && count <= INT_MAX)
        mca_coll_base_reduce_local(left, right, (int)count, type, op, NULL);
    else apply_to_unpacked(op, type, left, right, count);
}

/* A code is an operation's index, and in its lower half a type's `id`. Returns that type if the host has a loop for
 * both. */
static ompi_datatype_t *type_of_code(uint32_t code)
{
    const uint32_t index = code >> 16, id = code & 0xffff;
    if (index < ESTAFET_OP_SUM || index >= COUNT(ops) || id >= (uint32_t)ompi_mpi_unavailable.id) return NULL;
    void *const *functions = &ops[index]->first_function;
    return ompi_op_ddt_map[id] >= 0 && functions[ompi_op_ddt_map[id]] ? ompi_datatype_basicDatatypes[id] : NULL;
}

bool describe_update(const ompi_op_t *op, const ompi_datatype_t *type, estafet_reduction *into)
{
    if (find_builtin(op, type, into)) return true;
    *into = (estafet_reduction){.element_len = type->size, .code = index_of(op) << 16 | (uint32_t)type->id};
    if (op == &ompi_mpi_op_replace) into->op = ESTAFET_OP_REPLACE;
    if (op == &ompi_mpi_op_no_op) into->op = ESTAFET_OP_KEEP;
    return into->op != ESTAFET_OP_CUSTOM || type_of_code(into->code) != NULL;
}

bool apply_update(void *unused, uint32_t code, const void *from, void *into, size_t len)
{
    (void)unused;
    ompi_datatype_t *type = type_of_code(code);
    if (type == NULL || type->size == 0 || len % type->size != 0) return false;
    apply_op(ops[code >> 16], type, from, into, len);
    return true;
}
