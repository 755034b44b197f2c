"""The second stage: a small network that crops each candidate box, rescores it and corrects its edges."""
