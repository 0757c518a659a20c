//! Estafet inside Debian's Open MPI. Every run that should work shows by its counters that Estafet carried it.

mod collectives;
mod network;
mod packaged;
mod programs;
mod stalls;
mod switching;
mod windows;
