//! `samples DIRECTORY COUNT` seeds a corpus for each target.

use std::path::Path;
use std::{env, fs, io};

use estafet_fuzz::{frames, handshake, layouts};

fn main() -> io::Result<()> {
    let [_, home, count] = &env::args().collect::<Vec<_>>()[..] else { panic!("usage: samples DIRECTORY COUNT") };
    for (name, sample) in
        [("handshake", handshake::sample as fn(_) -> _), ("frames", frames::sample), ("layouts", layouts::sample)]
    {
        let corpus = Path::new(home).join(name);
        fs::create_dir_all(&corpus)?;
        (0..count.parse().expect("a number"))
            .try_for_each(|seed| fs::write(corpus.join(format!("sample-{seed}")), sample(seed)))?;
    }
    Ok(())
}
