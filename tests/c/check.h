/* What the tests of the C API share. */
#define _GNU_SOURCE
#include <estafet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == ESTAFET_OK)
/* The call must give that code, and words that include `part`. */
#define FAILS(call, code, part) CHECK((call) == (code) && strstr(estafet_last_error(), (part)))

static inline void fail(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: %s (the last error: %s)\n", file, line, condition, estafet_last_error());
    exit(3);
}

static inline estafet_envelope from(uint32_t source, int64_t tag)
{
    return (estafet_envelope){.source = source, .tag = tag};
}

/* A callback whose user data is where its status goes. */
static inline void keep_status(estafet_callback *callback, const estafet_status *status)
{
    *(estafet_status *)callback->user_data = *status;
    __atomic_store_n(&callback->user_data, NULL, __ATOMIC_RELEASE);
}

static inline bool has_run(void *callback)
{
    return __atomic_load_n(&((estafet_callback *)callback)->user_data, __ATOMIC_ACQUIRE) == NULL;
}
