"""The four papers, as resumable benchmarks."""
