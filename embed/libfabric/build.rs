//! Threads that have been inside the provider may run its destructors when they end, so it is never unloaded.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
