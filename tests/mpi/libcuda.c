/* A mock of the CUDA driver, with one device. Its memory faults when it is touched, even by the kernel: it is a mapping
 * without access, whose bytes lie in a second mapping that only the copy functions know. */
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#define DEVICE_LEN ((size_t)1 << 30)
#define CONTEXT ((void *)0xc0de)

enum { SUCCESS, INVALID_VALUE };
enum { ATTRIBUTE_CONTEXT = 1, ATTRIBUTE_MEMORY_TYPE = 2, ATTRIBUTE_IS_MANAGED = 8, ATTRIBUTE_DEVICE_ORDINAL = 9 };
enum { MEMORY_TYPE_DEVICE = 2 };

static char *device, *contents;
static size_t allocated;

/* For the tests. */
size_t mock_pointer_checks, mock_longest_copy;

static bool is_device(uintptr_t address)
{
    return address - (uintptr_t)device < allocated;
}

static void *real(uintptr_t address)
{
    return is_device(address) ? contents + (address - (uintptr_t)device) : (void *)address;
}

int cuMemAlloc(uintptr_t *address, size_t len)
{
    if (device == NULL) {
        device = mmap(NULL, DEVICE_LEN, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        contents = mmap(NULL, DEVICE_LEN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    }
    if (len >= DEVICE_LEN - allocated) return INVALID_VALUE;
    *address = (uintptr_t)device + allocated;
    allocated += (len + 256) / 256 * 256;
    return SUCCESS;
}

int cuMemcpy(uintptr_t into, uintptr_t from, size_t len)
{
    memmove(real(into), real(from), len);
    return SUCCESS;
}

/* Open MPI copies with this one. */
int cuMemcpyAsync(uintptr_t into, uintptr_t from, size_t len, void *stream)
{
    (void)stream;
    if (len > mock_longest_copy) mock_longest_copy = len;
    return cuMemcpy(into, from, len);
}

int cuPointerGetAttribute(void *value, int attribute, uintptr_t address)
{
    if (!is_device(address)) return INVALID_VALUE;
    if (attribute == ATTRIBUTE_CONTEXT) *(void **)value = CONTEXT;
    else if (attribute == ATTRIBUTE_MEMORY_TYPE) *(int *)value = MEMORY_TYPE_DEVICE;
    else if (attribute == ATTRIBUTE_IS_MANAGED || attribute == ATTRIBUTE_DEVICE_ORDINAL) *(int *)value = 0;
    else return INVALID_VALUE;
    return SUCCESS;
}

/* For host memory it succeeds, and leaves the values alone. */
int cuPointerGetAttributes(unsigned count, const int *attributes, void **values, uintptr_t address)
{
    __atomic_add_fetch(&mock_pointer_checks, 1, __ATOMIC_RELAXED);
    for (unsigned i = 0; i < count; i++) cuPointerGetAttribute(values[i], attributes[i], address);
    return SUCCESS;
}

int cuMemGetAddressRange(uintptr_t *base, size_t *len, uintptr_t address)
{
    *base = (uintptr_t)device;
    *len = allocated;
    return is_device(address) ? SUCCESS : INVALID_VALUE;
}

/* These store one value through their first argument, do nothing, or are not supported. */
#define GIVES(name, type, value)                                                                                       \
    int name(type *into)                                                                                               \
    {                                                                                                                  \
        *into = value;                                                                                                 \
        return SUCCESS;                                                                                                \
    }
#define RETURNS(name, result)                                                                                          \
    int name(void)                                                                                                     \
    {                                                                                                                  \
        return result;                                                                                                 \
    }
#define SECOND_VERSION(name) __typeof__(name) name##_v2 __attribute__((alias(#name)));

/* clang-format off */
GIVES(cuCtxGetCurrent, void *, CONTEXT) GIVES(cuCtxPopCurrent, void *, CONTEXT) GIVES(cuStreamCreate, void *, CONTEXT)
GIVES(cuEventCreate, void *, CONTEXT) GIVES(cuDevicePrimaryCtxRetain, void *, CONTEXT) GIVES(cuDeviceGetCount, int, 1)
GIVES(cuCtxGetDevice, int, 0) GIVES(cuDeviceGet, int, 0) GIVES(cuDeviceGetAttribute, int, 0)
GIVES(cuDeviceCanAccessPeer, int, 0)

RETURNS(cuCtxSetCurrent, SUCCESS) RETURNS(cuCtxPushCurrent, SUCCESS) RETURNS(cuMemFree, SUCCESS)
RETURNS(cuMemHostRegister, SUCCESS) RETURNS(cuMemHostUnregister, SUCCESS) RETURNS(cuPointerSetAttribute, SUCCESS)
RETURNS(cuEventRecord, SUCCESS) RETURNS(cuEventQuery, SUCCESS) RETURNS(cuEventSynchronize, SUCCESS)
RETURNS(cuEventDestroy, SUCCESS) RETURNS(cuStreamWaitEvent, SUCCESS) RETURNS(cuStreamSynchronize, SUCCESS)
RETURNS(cuStreamDestroy, SUCCESS)

RETURNS(cuIpcGetEventHandle, INVALID_VALUE) RETURNS(cuIpcOpenEventHandle, INVALID_VALUE)
RETURNS(cuIpcGetMemHandle, INVALID_VALUE) RETURNS(cuIpcOpenMemHandle, INVALID_VALUE)
RETURNS(cuIpcCloseMemHandle, INVALID_VALUE) RETURNS(cuDeviceGetPCIBusId, INVALID_VALUE)
RETURNS(cuDevicePrimaryCtxGetState, INVALID_VALUE) RETURNS(cuMemRetainAllocationHandle, INVALID_VALUE)
RETURNS(cuMemGetAllocationPropertiesFromHandle, INVALID_VALUE) RETURNS(cuMemRelease, INVALID_VALUE)
RETURNS(cuMemGetAccess, INVALID_VALUE) RETURNS(cuMemPoolGetAccess, INVALID_VALUE)

SECOND_VERSION(cuCtxPopCurrent) SECOND_VERSION(cuCtxPushCurrent) SECOND_VERSION(cuEventDestroy) SECOND_VERSION(cuMemAlloc)
SECOND_VERSION(cuMemFree) SECOND_VERSION(cuMemGetAddressRange) SECOND_VERSION(cuMemHostRegister)
SECOND_VERSION(cuStreamDestroy) SECOND_VERSION(cuIpcOpenMemHandle)
    /* clang-format on */
