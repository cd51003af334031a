"""The two ways to run the solver. They differ in speed and reach, never in what it decides."""
