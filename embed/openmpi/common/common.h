/* What the components for collectives and for one-sided calls share. Both build on the PML's endpoint.
 *
 *   op.c      MPI's operations
 *   packed.c  buffers as contiguous bytes in host memory
 */
#ifndef ESTAFET_COMMON_H
#define ESTAFET_COMMON_H

#include "../pml/pml.h"

#pragma GCC visibility push(hidden)

ALWAYS_INLINE int register_priority(mca_base_component_t *of, int *priority)
{
    mca_base_component_var_register(of, "priority", "Its priority among the components of its framework",
                                    MCA_BASE_VAR_TYPE_INT, NULL, 0, 0, OPAL_INFO_LVL_9, MCA_BASE_VAR_SCOPE_READONLY,
                                    priority);
    return OMPI_SUCCESS;
}

/* op.c */

/* Sets the operation, the number and the element's length if the engine has a loop for them, and says so. */
bool find_builtin(const ompi_op_t *op, const ompi_datatype_t *type, estafet_reduction *into);
/* Combines the `len` packed bytes of elements at `left` with those at `right`, into `right`, by the host's own loop. */
void apply_op(ompi_op_t *op, ompi_datatype_t *type, const void *left, void *right, size_t len);
/* Describes an accumulate on a predefined `type`, unless MPI does not define it. */
bool describe_update(const ompi_op_t *op, const ompi_datatype_t *type, estafet_reduction *into);
/* The `update` of every window. */
bool apply_update(void *unused, uint32_t code, const void *from, void *into, size_t len);

/* packed.c */

/* A buffer's bytes: where they lie, or a copy if they have gaps or are in GPU memory. */
typedef struct {
    estafet_block block;
    /* Its type is null unless there is a copy. */
    data_t original;
} packed_t;

/* What a copy starts with, and whether it is copied back. */
typedef enum { READS = 1, WRITES = 2 } access_t;

int make_copy(data_t data, access_t access, packed_t *into);
int end_copy(packed_t *packed, access_t access, int error);

/* `close_packed` follows it, also after an error. */
ALWAYS_INLINE int open_packed(data_t data, access_t access, packed_t *into)
{
    estafet_buffer buffer;
    if (UNLIKELY(!is_contiguous(data, &buffer) || is_on_gpu(data))) return make_copy(data, access, into);
    into->block = (estafet_block){buffer.data, buffer.len};
    into->original.type = NULL;
    return OMPI_SUCCESS;
}

/* Nothing is copied back after an `error`. Returns the first error. */
ALWAYS_INLINE int close_packed(packed_t *packed, access_t access, int error)
{
    return LIKELY(packed->original.type == NULL) ? error : end_copy(packed, access, error);
}

#pragma GCC visibility pop

#endif
