/* Failures as MPI error codes. Each lost peer gets a code of its own, whose string gives the cause. */
#include "pml.h"

#include <stdarg.h>

#define LONGEST_LINE 8192

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* By code and peer. */
static opal_hash_table_t *codes;

bool errors_init(void)
{
    return (codes = new_hash_table()) != NULL;
}

void errors_fini(void)
{
    delete_object(codes);
}

void print_error(const char *format, ...)
{
    char line[LONGEST_LINE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    estafet_notice(endpoint, line);
}

/* It is printed too: Open MPI's collectives replace codes with their own, and MPI's strings are short. */
static int new_code(const estafet_status *status)
{
    char text[MPI_MAX_ERROR_STRING];
    const char *message = estafet_explain(endpoint, status);
    snprintf(text, sizeof text, "%s", message);
    print_error("%s", message);
    int code = ompi_mpi_errcode_add(MPI_ERR_OTHER);
    ompi_mpi_errnum_add_string(code, text, (int)strlen(text) + 1);
    return code;
}

int error_code_of(const estafet_status *status)
{
    if (status->code == ESTAFET_CANCELLED) return MPI_SUCCESS;
    if (status->code == ESTAFET_TRUNCATED) return MPI_ERR_TRUNCATE;
    /* The buffer is the only argument that comes from the program unchecked. */
    if (status->code == ESTAFET_BAD_ARGUMENT) return MPI_ERR_BUFFER;
    uint64_t key = (uint64_t)status->code << 32 | status->peer;
    void *code;
    pthread_mutex_lock(&lock);
    if (opal_hash_table_get_value_uint64(codes, key, &code) != OMPI_SUCCESS) {
        code = (void *)(intptr_t)new_code(status);
        opal_hash_table_set_value_uint64(codes, key, code);
    }
    pthread_mutex_unlock(&lock);
    return (int)(intptr_t)code;
}
