//! Passes a token round the ranks: `estafet run -n 4 target/debug/examples/ring`.

const TOKEN: u32 = 0;

fn main() -> estafet::Result<()> {
    let world = estafet::init()?;
    let rank = world.rank();
    let size = world.size();
    let mut hops = [0u64];
    if rank > 0 {
        world.recv(rank - 1, TOKEN, &mut hops)?;
    }
    world.send((rank + 1) % size, TOKEN, &[hops[0] + 1])?;
    if rank == 0 {
        world.recv(size - 1, TOKEN, &mut hops)?;
        println!("the token came back after {} hops", hops[0]);
    }
    world.close()
}
