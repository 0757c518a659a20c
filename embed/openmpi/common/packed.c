/* Copies of the buffers that the engine cannot use where they lie. */
#include "common.h"

int make_copy(data_t data, access_t access, packed_t *into)
{
    const size_t len = data.count * data.type->size;
    *into = (packed_t){{malloc(len + 1), len}, data};
    /* The program may free it while a non-blocking call goes on. */
    retain(data.type);
    if (into->block.data == NULL) return OMPI_ERR_OUT_OF_RESOURCE;
    return access & READS ? pack(data, into->block.data) : OMPI_SUCCESS;
}

int end_copy(packed_t *packed, access_t access, int error)
{
    if (error == OMPI_SUCCESS && access & WRITES) error = unpack(packed->original, packed->block.data);
    release(packed->original.type);
    free(packed->block.data);
    return error;
}
