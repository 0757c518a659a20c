/* PETSc's conjugate gradients with a Jacobi preconditioner, on Poisson's equation in a square.
 *
 *   poisson POINTS_PER_SIDE SOLVES
 *
 * It prints the seconds of all solves, their iterations, and the largest value of the solution. */
#include <petscdmda.h>
#include <petscksp.h>

static PetscErrorCode assemble(DM grid, Mat matrix)
{
    DMDALocalInfo own;
    PetscCall(DMDAGetLocalInfo(grid, &own));
    for (PetscInt j = own.ys; j < own.ys + own.ym; j++)
        for (PetscInt i = own.xs; i < own.xs + own.xm; i++) {
            const MatStencil around[] = {{.i = i, .j = j},
                                         {.i = i - 1, .j = j},
                                         {.i = i + 1, .j = j},
                                         {.i = i, .j = j - 1},
                                         {.i = i, .j = j + 1}};
            for (int at = 0; at < 5; at++) {
                const MatStencil *point = around + at;
                if (point->i < 0 || point->j < 0 || point->i == own.mx || point->j == own.my) continue;
                PetscCall(MatSetValuesStencil(matrix, 1, around, 1, point, &(PetscScalar){at ? -1 : 4}, INSERT_VALUES));
            }
        }
    PetscCall(MatAssemblyBegin(matrix, MAT_FINAL_ASSEMBLY));
    return MatAssemblyEnd(matrix, MAT_FINAL_ASSEMBLY);
}

int main(int argc, char **argv)
{
    DM grid;
    Mat matrix;
    Vec source, solution;
    KSP solver;
    PC preconditioner;
    PetscInt iterations;
    PetscReal largest;
    if (argc != 3) return 2;
    const int side = atoi(argv[1]), solves = atoi(argv[2]);
    PetscCall(PetscInitializeNoArguments());
    PetscCall(DMDACreate2d(PETSC_COMM_WORLD, DM_BOUNDARY_NONE, DM_BOUNDARY_NONE, DMDA_STENCIL_STAR, side, side,
                           PETSC_DECIDE, PETSC_DECIDE, 1, 1, NULL, NULL, &grid));
    PetscCall(DMSetUp(grid));
    PetscCall(DMCreateMatrix(grid, &matrix));
    PetscCall(assemble(grid, matrix));
    PetscCall(MatCreateVecs(matrix, &solution, &source));
    PetscCall(VecSet(source, 1.0 / (side + 1) / (side + 1)));
    PetscCall(KSPCreate(PETSC_COMM_WORLD, &solver));
    PetscCall(KSPSetOperators(solver, matrix, matrix));
    PetscCall(KSPSetType(solver, KSPCG));
    PetscCall(KSPGetPC(solver, &preconditioner));
    PetscCall(PCSetType(preconditioner, PCJACOBI));
    PetscCall(KSPSetTolerances(solver, 1e-8, PETSC_DEFAULT, PETSC_DEFAULT, PETSC_DEFAULT));
    const double began = MPI_Wtime();
    for (int solve = 0; solve < solves; solve++) PetscCall(KSPSolve(solver, source, solution));
    const double seconds = MPI_Wtime() - began;
    PetscCall(KSPGetIterationNumber(solver, &iterations));
    PetscCall(VecMax(solution, NULL, &largest));
    PetscCall(PetscPrintf(PETSC_COMM_WORLD, "seconds %.6f\nresult %d %.6f\n", seconds, (int)iterations, largest));
    return PetscFinalize();
}
