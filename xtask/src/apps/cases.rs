//! The applications: their inputs, their own times, and what shows that they have computed the same.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::packages::require;
use crate::shell::{output, root};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Application {
    /// A Lennard-Jones melt
    Lammps,
    /// Its four global kernels: HPL, PTRANS, RandomAccess and FFT
    Hpcc,
    /// Conjugate gradients on Poisson's equation
    Petsc,
    /// Jacobi iteration in Fortran, on OpenCoarrays
    Coarrays,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Size {
    /// Two ranks on ob1 spend about a third of their time in MPI, as at the limit of strong scaling
    Small,
    /// Computing takes nearly all of it
    Ordinary,
}

const HPCC_KERNELS: [&str; 3] = ["HPL_time=", "PTRANS_time=", "MPIRandomAccess_time="];

fn number_after(text: &str, mark: &str) -> Result<f64> {
    let word = text.rsplit_once(mark).and_then(|(_, rest)| rest.split_whitespace().next());
    word.and_then(|word| word.parse().ok()).with_context(|| format!("no number follows {mark:?} in:\n{text}"))
}

impl Application {
    /// The extent of the problem, and how often it is repeated on two ranks.
    fn extent(self, size: Size) -> (usize, usize) {
        match (self, size) {
            (Self::Lammps, Size::Small) => (3, 15_000),
            (Self::Lammps, Size::Ordinary) => (16, 120),
            (Self::Hpcc, Size::Small) => (800, 1),
            (Self::Hpcc, Size::Ordinary) => (1600, 1),
            (Self::Petsc, Size::Small) => (24, 2500),
            (Self::Petsc, Size::Ordinary) => (384, 2),
            (Self::Coarrays, Size::Small) => (40, 150_000),
            (Self::Coarrays, Size::Ordinary) => (512, 1200),
        }
    }

    pub fn title(self, size: Size) -> String {
        let (extent, _) = self.extent(size);
        match self {
            Self::Lammps => format!("LAMMPS, {} atoms", 4 * extent.pow(3)),
            Self::Hpcc => format!("HPCC, order {extent}"),
            Self::Petsc => format!("PETSc CG, {extent}² points"),
            Self::Coarrays => format!("Coarrays, {extent}² points"),
        }
    }

    /// Installs it, or builds it in `home`.
    pub fn build(self, home: &Path) -> Result<()> {
        let source = |name| root().join("benches/apps").join(name);
        match self {
            Self::Lammps => require(&["lammps"]),
            Self::Hpcc => require(&["hpcc"]),
            Self::Petsc => {
                require(&["libpetsc-real3.18-dev"])?;
                let flags = output(Command::new("pkg-config").args(["--cflags", "--libs", "PETSc"]))?;
                let mut compiler = Command::new("mpicc.openmpi");
                compiler
                    .args(["-O2", "-Wall", "-Wextra", "-Werror"])
                    .arg(source("poisson.c"))
                    .args(flags.split_whitespace());
                output(compiler.args(["-o", "poisson"]).current_dir(home)).map(drop)
            }
            Self::Coarrays => {
                require(&["gfortran", "libcoarrays-openmpi-dev"])?;
                output(
                    Command::new("caf.openmpi")
                        .arg("-O2")
                        .arg(source("heat.f90"))
                        .args(["-o", "heat"])
                        .current_dir(home),
                )
                .map(drop)
            }
        }
    }

    /// Writes its input into `home`, and returns the words that run it there.
    pub fn prepare_case(self, size: Size, ranks: usize, home: &Path) -> Result<Vec<String>> {
        let (extent, repeats) = self.extent(size);
        // A small case takes far longer on ranks that share their cores.
        let repeats = if size == Size::Small && ranks > 2 { repeats.div_ceil(ranks) } else { repeats };
        let words = match self {
            Self::Lammps => {
                // The result is taken early, before the last bits of a sum have grown into another trajectory.
                let input = format!(
                    "units lj\nlattice fcc 0.8442\nregion box block 0 {extent} 0 {extent} 0 {extent}\ncreate_box 1 box\n\
                     create_atoms 1 box\nmass 1 1.0\nvelocity all create 1.44 87287 loop geom\npair_style lj/cut 2.5\n\
                     pair_coeff 1 1 1.0 1.0\nneigh_modify every 20 delay 0 check no\nfix 1 all nve\nrun 100\n\
                     print \"result $(pe:%.7f) $(press:%.7f)\"\nrun {repeats}\n"
                );
                fs::write(home.join("melt"), input)?;
                "lmp -log none -in melt".into()
            }
            Self::Hpcc => {
                let example = fs::read_to_string("/usr/share/doc/hpcc/examples/_hpccinf.txt")?;
                let value = |line: &str| match line.split_whitespace().nth(1) {
                    Some("Ns") => format!("{extent} Ns\n"),
                    Some("Ps") => format!("{} Ps\n", ranks / ranks.clamp(2, 4)),
                    Some("Qs") => format!("{} Qs\n", ranks.clamp(2, 4)),
                    _ => format!("{line}\n"),
                };
                fs::write(home.join("hpccinf.txt"), String::from_iter(example.lines().map(value)))?;
                "hpcc".into()
            }
            Self::Petsc => format!("./poisson {extent} {repeats}"),
            Self::Coarrays => format!("./heat {extent} {repeats}"),
        };
        Ok(words.split(' ').map(Into::into).collect())
    }

    /// The seconds that a run has reported, and its result.
    pub fn read(self, printed: &str, home: &Path) -> Result<(f64, String)> {
        if self == Self::Hpcc {
            let path = home.join("hpccoutf.txt");
            let report = fs::read_to_string(&path)?;
            fs::remove_file(path)?;
            ensure!(report.contains("\nSuccess=1"), "HPCC's own checks have failed:\n{report}");
            let points = number_after(&report, "MPIFFT_N=")?;
            let fft = 5.0 * points * points.log2() / 1e9 / number_after(&report, "MPIFFT_Gflops=")?;
            let others: Result<f64> = HPCC_KERNELS.iter().map(|mark| number_after(&report, mark)).sum();
            return Ok((fft + others?, "success".into()));
        }
        let result =
            printed.lines().find_map(|line| line.strip_prefix("result ")).context("it has printed no result")?;
        Ok((number_after(printed, if self == Self::Lammps { "Loop time of " } else { "seconds " })?, result.into()))
    }
}
