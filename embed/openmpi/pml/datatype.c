/* Datatypes with gaps. The host's description of one is turned into a layout at its first use, and kept on the type. */
#include "pml.h"

/* A type that has a layout becomes an object of this class, so that the layout is freed with it. */
static opal_class_t type_with_layout;

static void free_layout(opal_object_t *object)
{
    ompi_datatype_t *type = (ompi_datatype_t *)object;
    estafet_free_layout((estafet_layout *)(uintptr_t)type->pml_data);
    type->pml_data = 0;
}

void datatypes_init(void)
{
    define_class(&type_with_layout, "ompi_datatype_t", &ompi_datatype_t_class, sizeof(ompi_datatype_t), free_layout);
}

/* The description is a list of elements and of loops, each of which encloses the entries up to its end. Offsets count
 * from the type's origin, also inside a loop. Returns null without memory. */
static estafet_layout *translate(const dt_elem_desc_t *entries, size_t entry_count, ptrdiff_t extent)
{
    estafet_run *runs = malloc((entry_count + 1) * sizeof *runs);
    size_t run_count = 0;
    bool is_whole = runs != NULL;
    for (const dt_elem_desc_t *entry = entries; is_whole && entry < entries + entry_count; entry++) {
        if (entry->flags & OPAL_DATATYPE_FLAG_DATA) {
            const size_t len = entry->blocklen * opal_datatype_basicDatatypes[entry->type]->size;
            runs[run_count++] = (estafet_run){entry->disp, entry->count, entry->extent, len, NULL};
        } else if (entry->type == OPAL_DATATYPE_LOOP && entry->loop_count != 1) {
            /* A loop that runs once needs no level of its own, so its entries are taken as they come. */
            const estafet_layout *body = translate(entry + 1, entry->loop_items - 1, 0);
            runs[run_count++] = (estafet_run){0, entry->loop_count, entry->loop_extent, 0, body};
            is_whole = body != NULL;
            entry += entry->loop_items;
        }
    }
    estafet_layout *layout = NULL;
    if (is_whole && estafet_create_layout(runs, run_count, extent, &layout) != ESTAFET_OK)
        print_error("a datatype cannot be used: %s", estafet_last_error());
    while (run_count > 0) estafet_free_layout((estafet_layout *)runs[--run_count].nested);
    free(runs);
    return layout;
}

const estafet_layout *make_layout(ompi_datatype_t *type)
{
    estafet_layout *layout = translate(type->desc, type->desc_used, type->ub - type->lb);
    uint64_t known = 0;
    if (layout == NULL) return NULL;
    /* Release and acquire, with `layout_of` and with another thread that is here for the same type. */
    if (!__atomic_compare_exchange_n(&type->pml_data, &known, (uintptr_t)layout, false, __ATOMIC_ACQ_REL,
                                     __ATOMIC_ACQUIRE)) {
        estafet_free_layout(layout);
        return (const estafet_layout *)(uintptr_t)known;
    }
    /* The host leaves its predefined types in place for as long as the process lives. */
    if (!(type->flags & OMPI_DATATYPE_FLAG_PREDEFINED)) ((opal_object_t *)type)->obj_class = &type_with_layout;
    return layout;
}

int pack(data_t data, void *into)
{
    const size_t len = data.count * data.type->size;
    buffer_t source;
    const int error = describe(data, is_on_gpu(data) ? FROM_GPU : IN_HOST, &source);
    if (error != OMPI_SUCCESS || len == 0) return error;
    if (source.staging) source.buffer.convert(source.buffer.data, into, len);
    else if (source.buffer.convert) estafet_pack(&source.strided, 0, into, len);
    else memcpy(into, source.buffer.data, len);
    end_staging(source.staging);
    return OMPI_SUCCESS;
}

int unpack(data_t data, const void *from)
{
    const size_t len = data.count * data.type->size;
    buffer_t target;
    const int error = describe(data, is_on_gpu(data) ? TO_GPU : IN_HOST, &target);
    if (error != OMPI_SUCCESS || len == 0) return error;
    if (target.staging) target.buffer.convert(target.buffer.data, (void *)from, len);
    else if (target.buffer.convert) estafet_unpack(&target.strided, 0, from, len);
    else memcpy(target.buffer.data, from, len);
    end_staging(target.staging);
    return OMPI_SUCCESS;
}
