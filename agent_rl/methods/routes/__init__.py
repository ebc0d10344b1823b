"""Methods that reuse the student's own solved episodes, at the states that it reaches."""
