//! See `estafet_fuzz::frames`.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    estafet_fuzz::frames::feed(input);
});
