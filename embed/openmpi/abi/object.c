/* What the host's headers have inline: its objects, its components, and the completion of a request. */
#include "abi.h"

#define FIRST_BUCKETS 64

void define_class(opal_class_t *class, const char *name, opal_class_t *parent, size_t size,
                  void (*destruct)(opal_object_t *))
{
    class->cls_name = name;
    class->cls_parent = parent;
    class->cls_destruct = destruct;
    class->cls_sizeof = size;
    opal_class_initialize(class);
}

void *allocate_zeroed(size_t size)
{
    void *memory = malloc(size);
    /* This keeps the compiler from calling calloc, which does not use glibc's per-thread cache. */
    __asm__("" : "+r"(memory));
    return memory ? memset(memory, 0, size) : NULL;
}

void *new_object(opal_class_t *class, size_t size)
{
    opal_object_t *object = allocate_zeroed(size > class->cls_sizeof ? size : class->cls_sizeof);
    if (object == NULL) return NULL;
    if (class->cls_initialized != opal_class_init_epoch) opal_class_initialize(class);
#if OPAL_ENABLE_DEBUG
    object->obj_magic_id = 0xdeafbeeddeafbeed;
#endif
    object->obj_class = class;
    object->obj_reference_count = 1;
    for (void (**construct)(opal_object_t *) = class->cls_construct_array; *construct; construct++)
        (*construct)(object);
    return object;
}

void delete_object(void *object)
{
    for (void (**destruct)(opal_object_t *) = ((opal_object_t *)object)->obj_class->cls_destruct_array; *destruct;
         destruct++)
        (*destruct)(object);
    free(object);
}

opal_hash_table_t *new_hash_table(void)
{
    opal_hash_table_t *table = new_object(&opal_hash_table_t_class, 0);
    if (table == NULL || opal_hash_table_init(table, FIRST_BUCKETS) == OMPI_SUCCESS) return table;
    delete_object(table);
    return NULL;
}

void name_component(mca_base_component_t *component, const char *project, const char *framework, int major, int minor)
{
    component->mca_major_version = 2;
    component->mca_minor_version = 1;
    strcpy(component->mca_project_name, project);
    strcpy(component->mca_type_name, framework);
    component->mca_type_major_version = major;
    component->mca_type_minor_version = minor;
    strcpy(component->mca_component_name, "estafet");
    component->mca_project_major_version = component->mca_component_major_version = OMPI_MAJOR_VERSION;
    component->mca_project_minor_version = component->mca_component_minor_version = OMPI_MINOR_VERSION;
}

/* `sync` counts the requests that a thread still waits for. A failure ends its wait at once. */
static void notify(ompi_wait_sync_t *sync, int error)
{
    /* Release, with the barrier after the host's wait. */
    if (error != MPI_SUCCESS) {
        sync->status = OMPI_MAJOR_VERSION >= 5 ? error : OMPI_ERROR;
        __atomic_store_n(&sync->count, 0, __ATOMIC_RELEASE);
    } else if (__atomic_sub_fetch(&sync->count, 1, __ATOMIC_RELEASE) != 0) {
        return;
    }
    if (!opal_uses_threads) return;
    pthread_mutex_lock(&sync->lock);
    pthread_cond_signal(&sync->condition);
    pthread_mutex_unlock(&sync->lock);
    /* Release: the waiter destroys `sync` once it has seen this. */
    __atomic_store_n(&sync->signaling, false, __ATOMIC_RELEASE);
}

void complete_request(ompi_request_t *request)
{
    int (*callback)(ompi_request_t *) = request->req_complete_cb;
    request->req_complete_cb = NULL;
    /* One that returns anything else has freed the request, or started it again. */
    if (callback != NULL && callback(request) != 0) return;

    const int error = request->req_status.MPI_ERROR;
    ompi_wait_sync_t *waiter;
    if (opal_uses_threads) {
        /* Release, with the fence after a wait. Acquire, with the waiter that has put its `sync` here. */
        waiter = __atomic_exchange_n(&request->req_complete, REQUEST_COMPLETED, __ATOMIC_ACQ_REL);
    } else {
        waiter = request->req_complete;
        request->req_complete = REQUEST_COMPLETED;
    }
    if (waiter != REQUEST_PENDING && waiter != REQUEST_COMPLETED) notify(waiter, error);
}
