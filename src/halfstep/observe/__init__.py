"""What a run tells of itself: metrics, progress, its profile, advice and its report."""
