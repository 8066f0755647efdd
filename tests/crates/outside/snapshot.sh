# Commits the working tree to a repository of its own, so that a git URL can name it.
mkdir "$SCRATCH/repository"
git ls-files -co --exclude-standard | tar -c --ignore-failed-read -T - | tar -x -C "$SCRATCH/repository"
git -C "$SCRATCH/repository" init -q
git -C "$SCRATCH/repository" add -A
git -C "$SCRATCH/repository" -c user.name=packrt -c user.email=packrt@example.com commit -qm snapshot
