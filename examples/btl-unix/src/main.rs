//! `estafet run -n 3 --mca btl self,unix btl-unix` passes a megabyte round a ring.

fn main() -> estafet::Result<()> {
    let world = estafet::Builder::default().transport::<btl_unix::UnixBtl>().init()?;
    let rank = world.rank();
    let size = world.size();
    let left = (rank + size - 1) % size;
    let mut received = vec![0; 1 << 17];
    let send = world.isend((rank + 1) % size, 0, vec![rank; 1 << 17])?;
    world.recv(left, 0, &mut received)?;
    assert!(received.iter().all(|&word| word == left));
    send.wait()?;
    world.close()
}
