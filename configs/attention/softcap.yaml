# Scores that a tanh keeps within attention.cap.
name: softcap
