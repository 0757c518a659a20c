/* Data with gaps goes through the host's convertor, straight into and out of the transport. */
#include "pml_estafet.h"

#include "opal/datatype/opal_convertor.h"

/* More than the largest predefined type. */
#define STASH 64

/* The engine may cut a message at any byte, and the convertor must see only whole elements: it cannot pack part of
 * one, and when it unpacks part of one, some releases overrun a buffer or misplace the bytes. */
typedef struct {
    opal_convertor_t convertor;
    ompi_datatype_t *type;
    /* Sending: elements that have been packed and not yet taken. */
    size_t stash_start, stash_end;
    char stash[STASH];
    /* Receiving: every multiple of `unit` ends an element, and `partial` holds the bytes since the last multiple. */
    size_t unit, partial_len;
    char partial[];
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

static void unpack_elements(converter_t *converter, void *bytes, size_t len)
{
    uint32_t vectors = 1;
    if (len > 0) opal_convertor_unpack(&converter->convertor, &(struct iovec){bytes, len}, &vectors, &len);
}

static void unpack(void *state, void *bytes, size_t len)
{
    converter_t *converter = state;
    for (char *at = bytes, *end = at + len; at < end;) {
        const size_t left = (size_t)(end - at), missing = converter->unit - converter->partial_len;
        if (converter->partial_len == 0 && left >= converter->unit) {
            unpack_elements(converter, at, left - left % converter->unit);
            at = end - left % converter->unit;
            continue;
        }
        const size_t taken = left < missing ? left : missing;
        memcpy(converter->partial + converter->partial_len, at, taken);
        converter->partial_len = taken < missing ? converter->partial_len + taken : 0;
        if (taken == missing) unpack_elements(converter, converter->partial, converter->unit);
        at += taken;
    }
}

/* The size of the type's elements if they are all of one kind, and otherwise the size of the type. */
static size_t unit_of(const opal_datatype_t *type)
{
    /* The lowest four bits stand for loops and bounds. */
    const uint32_t kinds = type->bdt_used & ~0xfu;
    return __builtin_popcount(kinds) == 1 ? opal_datatype_basicDatatypes[__builtin_ctz(kinds)]->size : type->size;
}

int open_converter(const void *base, size_t count, ompi_datatype_t *type, direction_t direction, estafet_buffer *buffer)
{
    const size_t unit = direction == RECEIVING ? unit_of(&type->super) : 0;
    converter_t *converter = malloc(sizeof *converter + unit);
    if (converter == NULL) return OMPI_ERR_OUT_OF_RESOURCE;
    OBJ_CONSTRUCT(&converter->convertor, opal_convertor_t);
    OBJ_RETAIN(type);
    converter->type = type;
    converter->unit = unit;
    converter->stash_start = converter->stash_end = converter->partial_len = 0;
    (direction == SENDING ? opal_convertor_copy_and_prepare_for_send : opal_convertor_copy_and_prepare_for_recv)(
        ompi_mpi_local_convertor, &type->super, count, base, 0, &converter->convertor);
    *buffer = (estafet_buffer){converter, count * type->super.size, direction == SENDING ? pack : unpack};
    return OMPI_SUCCESS;
}

void close_converter(void *state, estafet_code code)
{
    converter_t *converter = state;
    /* A whole message ends with a whole element, even if it does not fill its last instance of the type. */
    if (code == ESTAFET_OK) unpack_elements(converter, converter->partial, converter->partial_len);
    OBJ_DESTRUCT(&converter->convertor);
    OBJ_RELEASE(converter->type);
    free(converter);
}
