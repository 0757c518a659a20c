//! Estafet under the MPIs that come from conda-forge, and as a provider of libfabric.

mod builds;
mod diagnosis;
mod mpis;
mod profile;
mod provider;
