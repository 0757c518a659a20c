/* A plug-in for the mpirun of 4.1, which finds it beside the PML. mpirun sends only variables that start with OMPI_ to
 * other hosts, and lets its command line replace the PML without a word. Being inside it, we can mend both, whichever
 * script or wrapper has called it. */
#include "../abi/abi.h"

#define PARAM_PREFIX "ESTAFET_MCA_"
/* `estafet exec` and `estafet env` set this. */
#define SWITCH "ESTAFET_PREFIX="
/* Only `estafet exec` sets this. Under a module, a job may opt out by naming another PML. */
#define REQUIRED "ESTAFET_REQUIRED="
#define PML "OMPI_MCA_pml="

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

static const char *value_in(char **environment, const char *start)
{
    for (; environment && *environment; environment++)
        if (starts_with(*environment, start)) return *environment + strlen(start);
    return NULL;
}

/* As `-x NAME` does, unless a `-x` has been given for it. */
static void forward(const char *assignment, char ***ranks)
{
    const char *equals = strchr(assignment, '=');
    char *name = equals ? strndup(assignment, (size_t)(equals - assignment)) : NULL;
    if (name == NULL) return;
    opal_setenv(name, equals + 1, false, ranks);
    opal_setenv(name, equals + 1, false, &orte_forwarded_envars);
    free(name);
}

static int parse_env(char *path, opal_cmd_line_t *command_line, char **own, char ***ranks)
{
    (void)path, (void)command_line;
    const char *pml = value_in(*ranks, PML) ? value_in(*ranks, PML) : value_in(own, PML);
    if (value_in(own, REQUIRED) && pml && strcmp(pml, "estafet") != 0) {
        fprintf(stderr,
                "estafet: `--mca pml %s` conflicts with Estafet, which is switched on; remove it, or leave "
                "out `estafet exec`\n",
                pml);
        return ORTE_ERR_SILENT;
    }
    for (; *own; own++)
        if (starts_with(*own, PARAM_PREFIX) || starts_with(*own, SWITCH)) forward(*own, ranks);
    return OMPI_SUCCESS;
}

static orte_schizo_base_module_t module;

/* Every module is called, in order of priority. Ours comes last, and sees what the others have set. */
static int query(mca_base_module_t **chosen, int *priority)
{
    *chosen = (mca_base_module_t *)&module;
    *priority = 0;
    return OMPI_SUCCESS;
}

EXPORTED orte_schizo_base_component_t mca_schizo_estafet_component;

static __attribute__((constructor)) void define_component(void)
{
    name_component(&mca_schizo_estafet_component.base_version, "orte", "schizo", 1, 0);
    mca_schizo_estafet_component.base_version.mca_query_component = query;
    module.parse_env = parse_env;
}
