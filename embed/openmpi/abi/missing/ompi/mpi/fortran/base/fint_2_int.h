/* Debian's packages leave this header out. The host's inline reduction names this one macro, and is never called. */
#define OMPI_INT_2_FINT(number) (number)
