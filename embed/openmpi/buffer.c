/* Data with gaps goes through the host's convertor, straight into and out of the transport. */
#include "pml_estafet.h"

#include "opal/datatype/opal_convertor.h"

/* More than the largest predefined type. */
#define STASH 64

typedef struct {
    opal_convertor_t convertor;
    ompi_datatype_t *type;
    /* The convertor packs only whole elements, and the engine may cut anywhere. */
    size_t stash_start, stash_end;
    char stash[STASH];
} converter_t;

static size_t pack_elements(converter_t *converter, void *into, size_t room)
{
    uint32_t vectors = 1;
    opal_convertor_pack(&converter->convertor, &(struct iovec){into, room}, &vectors, &room);
    return room;
}

static void pack(void *state, void *bytes, size_t len)
{
    converter_t *converter = state;
    for (char *at = bytes, *end = at + len; at < end;) {
        size_t room = (size_t)(end - at), stashed = converter->stash_end - converter->stash_start;
        if (stashed > 0) {
            size_t taken = stashed < room ? stashed : room;
            memcpy(at, converter->stash + converter->stash_start, taken);
            converter->stash_start += taken;
            at += taken;
        } else if (room >= STASH) {
            at += pack_elements(converter, at, room);
        } else {
            converter->stash_start = 0;
            converter->stash_end = pack_elements(converter, converter->stash, STASH);
        }
    }
}

static void unpack(void *state, void *bytes, size_t len)
{
    uint32_t vectors = 1;
    opal_convertor_unpack(&((converter_t *)state)->convertor, &(struct iovec){bytes, len}, &vectors, &len);
}

int open_converter(const void *base, size_t count, ompi_datatype_t *type, direction_t direction, estafet_buffer *buffer)
{
    converter_t *converter = malloc(sizeof *converter);
    if (converter == NULL) return OMPI_ERR_OUT_OF_RESOURCE;
    OBJ_CONSTRUCT(&converter->convertor, opal_convertor_t);
    OBJ_RETAIN(type);
    converter->type = type;
    converter->stash_start = converter->stash_end = 0;
    (direction == SENDING ? opal_convertor_copy_and_prepare_for_send : opal_convertor_copy_and_prepare_for_recv)(
        ompi_mpi_local_convertor, &type->super, count, base, 0, &converter->convertor);
    *buffer = (estafet_buffer){converter, count * type->super.size, direction == SENDING ? pack : unpack};
    return OMPI_SUCCESS;
}

void close_converter(void *state)
{
    converter_t *converter = state;
    OBJ_DESTRUCT(&converter->convertor);
    OBJ_RELEASE(converter->type);
    free(converter);
}
