//! `PMI_process_mapping`: blocks of (first node, nodes, ranks on each), which repeat until all ranks are placed.

/// The ranks on the node of `rank`, by a mapping such as `(vector,(0,2,4))`.
pub fn neighbours(mapping: &str, rank: usize, size: usize) -> Option<Vec<usize>> {
    let fields = mapping.strip_prefix("(vector,")?.split(['(', ',', ')']).filter(|field| !field.is_empty());
    let numbers: Vec<u32> = fields.map(|field| field.parse().ok()).collect::<Option<_>>()?;
    let (blocks, []) = numbers.as_chunks() else { return None };
    let blocks = blocks.iter().filter(|[_, _, each]| *each > 0);
    let nodes = blocks.flat_map(|&[first, nodes, each]| {
        (first..first.saturating_add(nodes)).flat_map(move |node| std::iter::repeat_n(node, each as usize))
    });
    let nodes = nodes.cycle().take(size);
    let own = nodes.clone().nth(rank)?;
    Some(nodes.enumerate().filter(|&(_, node)| node == own).map(|(rank, _)| rank).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_repeat_and_nonsense_gives_no_neighbours() {
        assert_eq!(neighbours("(vector,(0,1,1))", 1, 3), Some(vec![0, 1, 2]));
        assert_eq!(neighbours("(vector,(0,2,2))", 2, 7), Some(vec![2, 3, 6]));
        assert_eq!(neighbours("(vector,(0,1,3),(1,2,1))", 4, 5), Some(vec![4]));
        for nonsense in ["", "(vector,)", "(vector,(0,0,4))", "(vector,(0,4294967295,0))", "(vector,(0,1))"] {
            assert_eq!(neighbours(nonsense, 0, 2), None, "{nonsense}");
        }
    }
}
