"""Runner, learner and evaluator as plain objects that know nothing of Ray."""
