/* Datatypes with gaps. The host's description of one is turned into a layout at its first use, and kept on the type. */
#include "pml_estafet.h"

#include "opal/datatype/opal_datatype_internal.h"

/* A type that has a layout becomes an object of this class, so that the layout is freed with it. */
typedef ompi_datatype_t type_with_layout_t;

static void free_layout(type_with_layout_t *type)
{
    estafet_free_layout((estafet_layout *)(uintptr_t)type->pml_data);
    type->pml_data = 0;
}

static OBJ_CLASS_INSTANCE(type_with_layout_t, ompi_datatype_t, NULL, free_layout);

void datatypes_init(void)
{
    opal_class_initialize(OBJ_CLASS(type_with_layout_t));
}

/* The description is a list of elements and of loops, each of which encloses the entries up to its end. Offsets count
 * from the type's origin, also inside a loop. Returns null without memory. */
static estafet_layout *translate(const dt_elem_desc_t *entries, size_t entry_count, ptrdiff_t extent)
{
    estafet_run *runs = malloc((entry_count + 1) * sizeof *runs);
    size_t run_count = 0;
    bool is_whole = runs != NULL;
    for (const dt_elem_desc_t *entry = entries; is_whole && entry < entries + entry_count; entry++) {
        const ddt_elem_desc_t *element = &entry->elem;
        if (element->common.flags & OPAL_DATATYPE_FLAG_DATA) {
            const size_t len = element->blocklen * opal_datatype_basicDatatypes[element->common.type]->size;
            runs[run_count++] = (estafet_run){element->disp, element->count, element->extent, len, NULL};
        } else if (element->common.type == OPAL_DATATYPE_LOOP && entry->loop.loops != 1) {
            /* A loop that runs once needs no level of its own, so its entries are taken as they come. */
            const estafet_layout *body = translate(entry + 1, entry->loop.items - 1, 0);
            runs[run_count++] = (estafet_run){0, entry->loop.loops, entry->loop.extent, 0, body};
            is_whole = body != NULL;
            entry += entry->loop.items;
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
    const opal_datatype_t *opal = &type->super;
    estafet_layout *layout = translate(opal->desc.desc, opal->desc.used, opal->ub - opal->lb);
    uint64_t known = 0;
    if (layout == NULL) return NULL;
    /* Release and acquire, with `layout_of` and with another thread that is here for the same type. */
    if (!__atomic_compare_exchange_n(&type->pml_data, &known, (uintptr_t)layout, false, __ATOMIC_ACQ_REL,
                                     __ATOMIC_ACQUIRE)) {
        estafet_free_layout(layout);
        return (const estafet_layout *)(uintptr_t)known;
    }
    /* The host leaves its predefined types in place for as long as the process lives. */
    if (!ompi_datatype_is_predefined(type)) type->super.super.obj_class = OBJ_CLASS(type_with_layout_t);
    return layout;
}
