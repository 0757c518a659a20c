//! The collectives of one communicator, and the choice of algorithm for each.
//!
//! Barrier, broadcast and the reductions have two levels: shared memory within each host, and messages among one rank of
//! each. The others use shared memory if all ranks are on one host, and otherwise messages among all.

use estafet_datatype::{Region, RegionMut};

use crate::call::{Call, Ranks};
use crate::reduction::Reduction;
use crate::runtime::{Fault, Kind, Runtime};
use crate::steps::{BUFFER_LEN, Steps};
use crate::topology::{Topology, discover};
use crate::{exchanges, reductions, trees, within_host};

/// From this length of a block on, a reduce-scatter moves only the blocks that each rank needs.
const SHORTEST_SCATTERED: usize = 8 << 10;

type Outcome = Result<(), Fault>;

/// One rank's end of a series of collectives, which every rank calls in the same order.
///
/// A future that has been polled must be run to its end, or leaked. Buffers that only a root uses may be empty elsewhere.
pub struct Team {
    rank: usize,
    size: usize,
    topology: Option<Topology>,
    fault: Option<Fault>,
}

/// The two levels of one collective, as this rank sees them.
struct Levels<'a> {
    /// This host's steps, and the place there of the rank that acts for the host.
    local: Option<(&'a mut Steps, usize)>,
    /// Those ranks, if this is one of them.
    leaders: Option<Ranks<'a>>,
    /// The place of the root's host among them.
    root: usize,
}

fn block(index: usize, len: usize) -> std::ops::Range<usize> {
    index * len..(index + 1) * len
}

impl Team {
    /// It costs nothing until its first collective.
    pub fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, topology: (size == 1).then(Topology::default), fault: None }
    }

    /// One whose ranks all know that they use messages alone, and so need no set-up.
    pub fn without_shared_memory(rank: usize, size: usize) -> Self {
        Self { topology: Some(Topology::default()), ..Self::new(rank, size) }
    }

    fn all(&self) -> Ranks<'static> {
        Ranks { len: self.size, own: self.rank, list: None, substitute: None }
    }

    #[inline(always)]
    fn call<'a, R: Runtime>(&self, runtime: &'a R, kind: Kind, root: usize) -> Call<'a, R> {
        Call::new(runtime, kind, root as u32, self.size, self.fault)
    }

    /// Finds the topology, if this is the first collective.
    #[inline(always)]
    fn begin(&mut self, call: &mut Call<'_, impl Runtime>) -> impl Future<Output = Outcome> {
        #[inline(always)]
        async move {
            if self.topology.is_some() { Ok(()) } else { Box::pin(self.set_up(call)).await }
        }
    }

    /// Without a topology, this rank cannot know whom the others expect a message from. So a fault ends the collective.
    async fn set_up(&mut self, call: &mut Call<'_, impl Runtime>) -> Outcome {
        if call.is_sound() {
            let topology = discover(call, self.all()).await;
            match (call.fault, &topology.steps) {
                (None, _) => self.topology = Some(topology),
                (Some(fault), Some(steps)) => steps.abandon(call.runtime, fault),
                _ => {}
            }
            self.fault = call.fault;
        }
        self.fault.map_or(Ok(()), Err)
    }

    #[inline(always)]
    fn end(&mut self, call: &Call<'_, impl Runtime>) -> Outcome {
        let Some(fault) = call.fault else { return Ok(()) };
        self.fault = Some(fault);
        if let Some(Topology { steps: Some(steps), .. }) = &self.topology {
            steps.abandon(call.runtime, fault);
        }
        Err(fault)
    }

    /// The steps, if all ranks are on this host. A rank's place there is then its rank.
    #[inline(always)]
    fn only_host(&mut self) -> Option<&mut Steps> {
        self.topology.as_mut().filter(|topology| topology.hosts.is_none())?.steps.as_mut()
    }

    /// `root` acts for its own host. If the levels do not suit a `reduction`, every rank is taken to be a host.
    fn levels(&mut self, root: usize, reduction: Option<&Reduction>) -> Levels<'_> {
        let flat = Levels { local: None, leaders: Some(self.all()), root };
        let Some(Topology { steps, hosts: Some(hosts) }) = &mut self.topology else { return flat };
        if reduction.is_some_and(|it| it.element_len() > BUFFER_LEN || !(it.is_commutative() || hosts.is_in_order)) {
            return flat;
        }
        let (own, top) = (hosts.host_of[self.rank] as usize, hosts.host_of[root] as usize);
        let leaders =
            Ranks { len: hosts.leaders.len(), own, list: Some(&hosts.leaders), substitute: Some((top, root as u32)) };
        let leader = leaders.at(own);
        let local = steps.as_mut().map(|steps| (steps.ranks().partition_point(|&rank| rank < leader), steps));
        Levels {
            local: local.map(|(place, steps)| (steps, place)),
            leaders: (leader as usize == self.rank).then_some(leaders),
            root: top,
        }
    }

    /// Returns when every rank has called it.
    #[inline(always)]
    pub fn barrier(&mut self, runtime: &impl Runtime) -> impl Future<Output = Outcome> {
        #[inline(always)]
        async move {
            let mut call = self.call(runtime, Kind::Barrier, 0);
            self.begin(&mut call).await?;
            match self.only_host() {
                Some(steps) => _ = within_host::barrier(steps, &mut call).await,
                None => Box::pin(self.barrier_in_levels(&mut call)).await,
            }
            self.end(&call)
        }
    }

    async fn barrier_in_levels(&mut self, call: &mut Call<'_, impl Runtime>) {
        let Levels { mut local, leaders, .. } = self.levels(0, None);
        if let Some((steps, leader)) = &mut local {
            within_host::arrive(steps, call, Some(*leader)).await;
        }
        if let Some(leaders) = leaders {
            trees::barrier(call, leaders).await;
        }
        if let Some((steps, leader)) = local {
            within_host::bcast(steps, call, RegionMut::EMPTY, leader).await;
        }
    }

    /// Gives every rank the `data` of `root`.
    #[inline(always)]
    pub fn bcast(&mut self, runtime: &impl Runtime, data: RegionMut, root: usize) -> impl Future<Output = Outcome> {
        #[inline(always)]
        async move {
            let mut call = self.call(runtime, Kind::Bcast, root);
            self.begin(&mut call).await?;
            match self.only_host() {
                Some(steps) => _ = within_host::bcast(steps, &mut call, data, root).await,
                None => Box::pin(self.bcast_in_levels(&mut call, data, root)).await,
            }
            self.end(&call)
        }
    }

    async fn bcast_in_levels(&mut self, call: &mut Call<'_, impl Runtime>, data: RegionMut, root: usize) {
        let Levels { local, leaders, root } = self.levels(root, None);
        if let Some(leaders) = leaders {
            trees::bcast(call, leaders, data, root).await;
        }
        if let Some((steps, leader)) = local {
            within_host::bcast(steps, call, data, leader).await;
        }
    }

    /// The result goes to `root`, or with `None` to every rank.
    #[inline(always)]
    fn combine(
        &mut self,
        call: &mut Call<'_, impl Runtime>,
        reduction: &Reduction,
        input: Region,
        output: RegionMut,
        root: Option<usize>,
    ) -> impl Future<Output = ()> {
        #[inline(always)]
        async move {
            if let Some(steps) = self.only_host().filter(|_| reduction.element_len() <= BUFFER_LEN) {
                within_host::reduce(steps, call, reduction, input, output, root).await;
            } else {
                Box::pin(self.combine_in_levels(call, reduction, input, output, root)).await;
            }
        }
    }

    async fn combine_in_levels(
        &mut self,
        call: &mut Call<'_, impl Runtime>,
        reduction: &Reduction,
        mut input: Region,
        output: RegionMut,
        root: Option<usize>,
    ) {
        let wants_result = root.is_none_or(|root| root == self.rank);
        let Levels { mut local, leaders, root: top } = self.levels(root.unwrap_or(0), Some(reduction));
        if let Some((steps, leader)) = &mut local {
            let of_host = if leaders.is_some() && !wants_result { call.scratch(input.len()) } else { output };
            within_host::reduce(steps, call, reduction, input, of_host, Some(*leader)).await;
            input = of_host.readable();
        }
        match (leaders, root) {
            (Some(leaders), None) => reductions::allreduce(call, leaders, reduction, input, output).await,
            (Some(leaders), Some(_)) => reductions::reduce(call, leaders, reduction, input, output, top).await,
            (None, _) => {}
        }
        if let (Some((steps, leader)), None) = (local, root) {
            within_host::bcast(steps, call, output, leader).await;
        }
    }

    /// Combines the ranks' `input` into `output` at `root`, or with `None` at every rank. There the two have one length, and
    /// are the same bytes or do not overlap.
    #[inline(always)]
    pub fn reduce(
        &mut self,
        runtime: &impl Runtime,
        reduction: &Reduction,
        input: Region,
        output: RegionMut,
        root: Option<usize>,
    ) -> impl Future<Output = Outcome> {
        #[inline(always)]
        async move {
            let kind = if root.is_some() { Kind::Reduce } else { Kind::Allreduce };
            let mut call = self.call(runtime, kind, root.unwrap_or(0));
            self.begin(&mut call).await?;
            self.combine(&mut call, reduction, input, output, root).await;
            self.end(&call)
        }
    }

    /// `input` has a block for each rank, which gets their combination in `output`. That may be the first block.
    pub async fn reduce_scatter(
        &mut self,
        runtime: &impl Runtime,
        reduction: &Reduction,
        input: Region,
        output: RegionMut,
    ) -> Outcome {
        let mut call = self.call(runtime, Kind::ReduceScatterBlock, 0);
        self.begin(&mut call).await?;
        let len = output.capacity();
        if len >= SHORTEST_SCATTERED && reduction.is_commutative() && self.size > 1 {
            self.announce(&mut call, true, None).await;
            let result = if input.start() == output.start() { call.scratch(len) } else { output };
            reductions::reduce_scatter(&mut call, self.all(), reduction, input, result).await;
            call.copy(output, result.readable());
        } else {
            let all = call.scratch(input.len());
            self.combine(&mut call, reduction, input, all, None).await;
            call.copy(output, all.readable().part(block(self.rank, len)));
        }
        self.end(&call)
    }

    async fn announce(&mut self, call: &mut Call<'_, impl Runtime>, receives: bool, root: Option<usize>) {
        if let Some(steps) = self.only_host() {
            within_host::announce(steps, call, receives, root).await;
        }
    }

    /// This rank's block for itself, which may be in place already.
    #[inline(always)]
    fn keep_own(&self, call: &mut Call<'_, impl Runtime>, into: RegionMut, own: Region) {
        if own.len() > into.capacity() { call.fail(Fault::Length(self.rank as u32)) } else { into.copy_from(own) }
    }

    /// Each rank's block goes to its place in `all` at `root`. The root's may be there already.
    pub async fn gather(&mut self, runtime: &impl Runtime, own: Region, all: RegionMut, root: usize) -> Outcome {
        let mut call = self.call(runtime, Kind::Gather, root);
        self.begin(&mut call).await?;
        let len = if self.rank == root { all.capacity() / self.size } else { own.len() };
        if self.rank == root {
            self.keep_own(&mut call, all.part(block(root, len)), own);
        }
        match self.only_host() {
            Some(steps) => {
                _ = within_host::gather(steps, &mut call, own, len, Some(root), |at| all.part(block(at, len))).await
            }
            None => trees::gather(&mut call, self.all(), own, all, len, root).await,
        }
        self.end(&call)
    }

    /// The same for blocks of any lengths.
    pub async fn gatherv(&mut self, runtime: &impl Runtime, own: Region, all: &[RegionMut], root: usize) -> Outcome {
        let mut call = self.call(runtime, Kind::Gatherv, root);
        self.begin(&mut call).await?;
        self.announce(&mut call, self.rank == root, None).await;
        if self.rank == root {
            self.keep_own(&mut call, all[root], own);
        }
        trees::gather_directly(&mut call, self.all(), own, root, |place| all[place]).await;
        self.end(&call)
    }

    /// Each rank gets its block of `all` at `root`. The root's `own` may be that very block.
    pub async fn scatter(&mut self, runtime: &impl Runtime, all: Region, own: RegionMut, root: usize) -> Outcome {
        let mut call = self.call(runtime, Kind::Scatter, root);
        self.begin(&mut call).await?;
        let len = if self.rank == root { all.len() / self.size } else { own.capacity() };
        if self.rank == root {
            self.keep_own(&mut call, own, all.part(block(root, len)));
        }
        if let Some(steps) = self.only_host().filter(|steps| within_host::suits_scatter(steps, len)) {
            within_host::scatter(steps, &mut call, all, len, Some(root), |_| own).await;
        } else {
            self.announce(&mut call, true, Some(root)).await;
            trees::scatter(&mut call, self.all(), all, own, len, root).await;
        }
        self.end(&call)
    }

    /// The same for blocks of any lengths.
    pub async fn scatterv(&mut self, runtime: &impl Runtime, all: &[Region], own: RegionMut, root: usize) -> Outcome {
        let mut call = self.call(runtime, Kind::Scatterv, root);
        self.begin(&mut call).await?;
        self.announce(&mut call, true, Some(root)).await;
        if self.rank == root {
            self.keep_own(&mut call, own, all[root]);
        }
        trees::scatter_directly(&mut call, self.all(), own, root, |place| all[place]).await;
        self.end(&call)
    }

    #[inline(always)]
    fn share(
        &mut self,
        runtime: &impl Runtime,
        kind: Kind,
        own: Region,
        longest: usize,
        room_for: impl Fn(usize) -> RegionMut,
    ) -> impl Future<Output = Outcome> {
        #[inline(always)]
        async move {
            let mut call = self.call(runtime, kind, 0);
            self.begin(&mut call).await?;
            self.keep_own(&mut call, room_for(self.rank), own);
            match self.only_host() {
                Some(steps) => _ = within_host::gather(steps, &mut call, own, longest, None, room_for).await,
                None => exchanges::allgather(&mut call, self.all(), room_for).await,
            }
            self.end(&call)
        }
    }

    /// Each rank's block goes to its place in `all` at every rank. This rank's may be there already.
    #[inline(always)]
    pub fn allgather(&mut self, runtime: &impl Runtime, own: Region, all: RegionMut) -> impl Future<Output = Outcome> {
        #[inline(always)]
        async move {
            let len = all.capacity() / self.size;
            self.share(runtime, Kind::Allgather, own, len, |place| all.part(block(place, len))).await
        }
    }

    /// The same for blocks of any lengths.
    pub async fn allgatherv(&mut self, runtime: &impl Runtime, own: Region, all: &[RegionMut]) -> Outcome {
        let longest = all.iter().map(|block| block.capacity()).max().unwrap_or(0);
        self.share(runtime, Kind::Allgatherv, own, longest, |place| all[place]).await
    }

    /// Each rank gets its block of every rank's `input`. That does not overlap `output`.
    #[inline(always)]
    pub fn alltoall(
        &mut self,
        runtime: &impl Runtime,
        input: Region,
        output: RegionMut,
    ) -> impl Future<Output = Outcome> {
        #[inline(always)]
        async move {
            let mut call = self.call(runtime, Kind::Alltoall, 0);
            self.begin(&mut call).await?;
            let (len, room) = (input.len() / self.size, output.capacity() / self.size);
            let room_for = |place| output.part(block(place, room));
            self.keep_own(&mut call, room_for(self.rank), input.part(block(self.rank, len)));
            if let Some(steps) = self.only_host().filter(|steps| within_host::suits_scatter(steps, len)) {
                within_host::scatter(steps, &mut call, input, len, None, room_for).await;
            } else {
                self.announce(&mut call, true, None).await;
                match len == room {
                    true => exchanges::alltoall(&mut call, self.all(), input, output, len).await,
                    false => {
                        exchanges::alltoall_directly(&mut call, self.all(), |at| input.part(block(at, len)), room_for)
                            .await
                    }
                }
            }
            self.end(&call)
        }
    }

    /// The same for blocks of any lengths.
    pub async fn alltoallv(&mut self, runtime: &impl Runtime, input: &[Region], output: &[RegionMut]) -> Outcome {
        let mut call = self.call(runtime, Kind::Alltoallv, 0);
        self.begin(&mut call).await?;
        self.announce(&mut call, true, None).await;
        self.keep_own(&mut call, output[self.rank], input[self.rank]);
        exchanges::alltoall_directly(&mut call, self.all(), |place| input[place], |place| output[place]).await;
        self.end(&call)
    }
}
