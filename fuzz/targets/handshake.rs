//! See `estafet_fuzz::handshake`.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    estafet_fuzz::handshake::feed(input);
});
