/* Failures as MPI error codes. Each lost peer gets a code of its own, whose string gives the cause. */
#include "pml.h"

#include <stdarg.h>

#define LONGEST_LINE 8192

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* By the digests of their messages. */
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
static int new_code(const char *message)
{
    char text[MPI_MAX_ERROR_STRING];
    snprintf(text, sizeof text, "%s", message);
    print_error("%s", message);
    int code = ompi_mpi_errcode_add(MPI_ERR_OTHER);
    ompi_mpi_errnum_add_string(code, text, (int)strlen(text) + 1);
    return code;
}

/* The same message has the same code. */
static int code_of_message(const char *message)
{
    /* FNV-1a. */
    uint64_t key = 0xcbf29ce484222325;
    for (const char *at = message; *at; at++) key = (key ^ (unsigned char)*at) * 0x100000001b3;
    void *code;
    pthread_mutex_lock(&lock);
    if (opal_hash_table_get_value_uint64(codes, key, &code) != OMPI_SUCCESS) {
        code = (void *)(intptr_t)new_code(message);
        opal_hash_table_set_value_uint64(codes, key, code);
    }
    pthread_mutex_unlock(&lock);
    return (int)(intptr_t)code;
}

int error_code_of(const estafet_status *status)
{
    if (status->code == ESTAFET_CANCELLED) return MPI_SUCCESS;
    if (status->code == ESTAFET_TRUNCATED) return MPI_ERR_TRUNCATE;
    /* The buffer is the only argument that comes from the program unchecked. */
    if (status->code == ESTAFET_BAD_ARGUMENT) return MPI_ERR_BUFFER;
    return code_of_message(estafet_explain(endpoint, status));
}

int error_code_of_call(estafet_code code)
{
    return code == ESTAFET_BAD_ARGUMENT ? MPI_ERR_BUFFER : code_of_message(estafet_last_error());
}
