/* Buffers in GPU memory. The engine never sees their addresses: it gets a callback, which moves the bytes through a
 * window in host memory with the host's own GPU copy. So the sender's copy of one window, the transfer of the last and
 * the receiver's copy of the one before go on at the same time. */
#include "pml.h"

#include <dlfcn.h>

/* Long enough that the fixed cost of a GPU copy, about 10 us, is small beside it. */
#define WINDOW_LEN (512 << 10)

bool accepts_gpu_buffers;

#if OMPI_MAJOR_VERSION >= 5

bool gpu_init(void)
{
    accepts_gpu_buffers = strcmp(opal_accelerator_base_selected_component.mca_component_name, "null") != 0;
    return true;
}

void gpu_fini(void)
{
}

bool is_gpu_address(const void *address)
{
    return opal_accelerator.check_addr(address, &(int){0}, &(uint64_t){0}) > 0;
}

static void gpu_copy(void *into, void *from, size_t len)
{
    const int any = MCA_ACCELERATOR_NO_DEVICE_ID;
    const int error = opal_accelerator.mem_copy(any, any, into, from, len, MCA_ACCELERATOR_TRANSFER_UNSPEC);
    if (error == OMPI_SUCCESS) return;
    /* The message is under way, and would arrive with wrong bytes. The host's own PML ends the job too. */
    print_error("a copy of %zu bytes from %p to %p has failed on the GPU (error %d); check the buffer's length", len,
                from, into, error);
    ompi_mpi_abort(MPI_COMM_WORLD, MPI_ERR_BUFFER);
}

#else

/* The host leaves it to the transports to load the driver, through this library of its own. */
#define COMMON_CUDA "libmca_common_cuda.so.40"

static void *common_cuda;

bool gpu_init(void)
{
    Dl_info opal;
    if (opal_cuda_check_one_buf == NULL || !opal_cuda_support || !dladdr(opal_cuda_check_one_buf, &opal)) return true;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s/" COMMON_CUDA, (int)(strrchr(opal.dli_fname, '/') - opal.dli_fname),
             opal.dli_fname);
    common_cuda = dlopen(path, RTLD_NOW);
    int (*load_driver)(void) = common_cuda ? dlsym(common_cuda, "mca_common_cuda_stage_one_init") : NULL;
    if (load_driver == NULL) {
        print_error("this Open MPI's CUDA support cannot be loaded (%s); if the program passes no GPU buffers, add "
                    "`--mca opal_cuda_support 0`",
                    dlerror());
        return false;
    }
    /* It turns the support off if there is no driver. */
    load_driver();
    accepts_gpu_buffers = opal_cuda_support;
    return true;
}

void gpu_fini(void)
{
    void (*unload_driver)(void) = common_cuda ? dlsym(common_cuda, "mca_common_cuda_fini") : NULL;
    if (unload_driver != NULL) unload_driver();
}

bool is_gpu_address(const void *address)
{
    return opal_cuda_check_one_buf((char *)address, NULL);
}

/* The host ends the job if it fails. */
static void gpu_copy(void *into, void *from, size_t len)
{
    opal_cuda_memcpy_sync(into, from, len);
}

#endif

struct staging_t {
    /* Retained: the program may free it while the transfer goes on. */
    ompi_datatype_t *type;
    /* Without a layout, `origin` is the first of contiguous bytes. */
    estafet_strided strided;
    bool is_receive;
    /* The message's length, and how much of it has been copied to or from the GPU. */
    size_t len, copied;
    /* The bytes of the window that the engine has taken or given, and how many it can. */
    size_t used, limit;
    char window[];
};

/* Copies the next `len` bytes of the message between the window and the GPU, block by block. */
static void copy_window(staging_t *staging, size_t len)
{
    for (size_t done = 0, block; done < len; done += block, staging->copied += block) {
        block = len - done;
        void *gpu = (char *)staging->strided.origin + staging->copied;
        if (staging->strided.layout) estafet_locate(&staging->strided, staging->copied, &gpu, &block);
        if (staging->is_receive) gpu_copy(gpu, staging->window + done, block);
        else gpu_copy(staging->window + done, gpu, block);
    }
}

static void convert(void *state, void *bytes, size_t len)
{
    staging_t *staging = state;
    for (size_t done = 0, part; done < len; done += part) {
        if (staging->used == staging->limit) {
            if (staging->is_receive) copy_window(staging, staging->used);
            const size_t left = staging->len - staging->copied;
            staging->used = 0;
            staging->limit = left < WINDOW_LEN ? left : WINDOW_LEN;
            if (!staging->is_receive) copy_window(staging, staging->limit);
        }
        part = len - done < staging->limit - staging->used ? len - done : staging->limit - staging->used;
        if (staging->is_receive) memcpy(staging->window + staging->used, (char *)bytes + done, part);
        else memcpy((char *)bytes + done, staging->window + staging->used, part);
        staging->used += part;
    }
}

staging_t *begin_staging(data_t data, bool is_receive, estafet_buffer *buffer)
{
    const bool has_gaps = !is_contiguous(data, buffer);
    const estafet_strided strided = {has_gaps ? (void *)data.base : buffer->data, data.count,
                                     has_gaps ? layout_of(data.type) : NULL};
    if (has_gaps && strided.layout == NULL) return NULL;
    staging_t *staging = malloc(sizeof *staging + (buffer->len < WINDOW_LEN ? buffer->len : WINDOW_LEN));
    if (staging == NULL) return NULL;
    retain(data.type);
    *staging = (staging_t){.type = data.type, .strided = strided, .is_receive = is_receive, .len = buffer->len};
    *buffer = (estafet_buffer){staging, staging->len, convert};
    return staging;
}

void end_staging(staging_t *staging)
{
    if (staging == NULL) return;
    if (staging->is_receive) copy_window(staging, staging->used);
    release(staging->type);
    free(staging);
}
