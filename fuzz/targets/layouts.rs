//! See `estafet_fuzz::layouts`.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    estafet_fuzz::layouts::feed(input);
});
